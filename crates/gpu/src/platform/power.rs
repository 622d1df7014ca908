//! Whether the machine runs on its battery. Where that cannot be told, it does not.

#[cfg(target_vendor = "apple")]
pub fn on_battery() -> bool {
    /// `kIOPSTimeRemainingUnlimited`.
    const UNLIMITED_SECONDS: f64 = -2.0;
    // SAFETY: this is the function's signature in `IOPowerSources.h`, and it has no precondition.
    #[link(name = "IOKit", kind = "framework")]
    unsafe extern "C" {
        safe fn IOPSGetTimeRemainingEstimate() -> f64;
    }
    IOPSGetTimeRemainingEstimate() != UNLIMITED_SECONDS
}

#[cfg(not(target_vendor = "apple"))]
pub fn on_battery() -> bool {
    is_discharging("/sys/class/power_supply".as_ref())
}

/// The battery of a mouse or a keyboard has the scope `Device`.
#[cfg(not(target_vendor = "apple"))]
fn is_discharging(supplies: &std::path::Path) -> bool {
    std::fs::read_dir(supplies).into_iter().flatten().flatten().any(|supply| {
        let has = |name: &str, value: &str| {
            std::fs::read_to_string(supply.path().join(name)).is_ok_and(|text| text.trim() == value)
        };
        has("status", "Discharging") && !has("scope", "Device")
    })
}

#[cfg(all(test, not(target_vendor = "apple")))]
mod tests {
    use super::*;

    #[test]
    fn only_the_machines_own_battery_counts_and_only_while_it_drains() {
        let supplies = tempfile::tempdir().unwrap();
        let set = |supply: &str, name: &str, value: &str| {
            let folder = supplies.path().join(supply);
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join(name), format!("{value}\n")).unwrap();
        };
        assert!(!is_discharging(&supplies.path().join("absent")));
        set("mouse", "status", "Discharging");
        set("mouse", "scope", "Device");
        set("BAT0", "status", "Charging");
        assert!(!is_discharging(supplies.path()));
        set("BAT0", "status", "Discharging");
        assert!(is_discharging(supplies.path()));
    }
}
