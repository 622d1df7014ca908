//! Every instruction set against the scalar reference. One that this processor lacks is ignored, and
//! has `lacking` in its path.
//!
//! An extension multiplies only long calls, and the suite compares those with short ones bit for bit.
//! So it also shows that AVX-VNNI gives AVX2's results, and i8mm NEON's.

macro_rules! instruction_set {
    ($module:ident, $name:literal, $set:ident) => {
        mod $module {
            use spillway_cpu::{Cpu, InstructionSet};

            fn cpu() -> Cpu {
                Cpu::with(InstructionSet::$set, 3).expect(concat!("this processor lacks ", $name))
            }

            // Activations are rounded to 8 bits before they meet quantized weights.
            #[cfg(not(lacks = $name))]
            spillway_reference::conformance_tests!([] cpu, quantized_tolerance = 0.01);

            #[cfg(lacks = $name)]
            mod lacking {
                spillway_reference::conformance_tests!(
                    [#[ignore = "needs a processor with these instructions"]] super::cpu,
                    quantized_tolerance = 0.01
                );
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
instruction_set!(avx2, "avx2", Avx2);
#[cfg(target_arch = "x86_64")]
instruction_set!(avx_vnni, "avxvnni", AvxVnni);
#[cfg(target_arch = "x86_64")]
instruction_set!(avx512, "avx512", Avx512Vnni);
#[cfg(target_arch = "aarch64")]
instruction_set!(neon, "neon", Neon);
#[cfg(target_arch = "aarch64")]
instruction_set!(i8mm, "i8mm", NeonI8mm);

/// Otherwise the kernels that are in use could go untested.
#[test]
fn no_instruction_set_that_this_processor_has_is_ignored() {
    use spillway_cpu::{Cpu, InstructionSet};
    for (set, is_ignored) in [
        (InstructionSet::Avx2, cfg!(lacks = "avx2")),
        (InstructionSet::Avx512Vnni, cfg!(lacks = "avx512")),
        (InstructionSet::AvxVnni, cfg!(lacks = "avxvnni")),
        (InstructionSet::NeonI8mm, cfg!(lacks = "i8mm")),
        (InstructionSet::Neon, cfg!(lacks = "neon")),
    ] {
        let is_present = Cpu::with(set, 1).is_some();
        assert!(!(is_ignored && is_present), "{set}. Run `cargo clean -p spillway-cpu`.");
    }
}
