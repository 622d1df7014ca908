//! Every instruction set against the scalar reference. One that this processor lacks is skipped.

macro_rules! instruction_set {
    ($module:ident, $set:ident, $threads:expr) => {
        mod $module {
            use spillway_cpu::{Cpu, InstructionSet};

            // Activations are rounded to 8 bits before they meet quantized weights.
            spillway_reference::conformance_tests!(
                || Cpu::with(InstructionSet::$set, $threads),
                quantized_tolerance = 0.01
            );
        }
    };
}

#[cfg(target_arch = "x86_64")]
instruction_set!(avx2, Avx2, 3);
#[cfg(target_arch = "x86_64")]
instruction_set!(avx512, Avx512Vnni, 3);
#[cfg(target_arch = "aarch64")]
instruction_set!(neon, Neon, 3);
