//! Finding a GPU, and loading a model onto it.

use std::sync::{Arc, OnceLock};

use spillway_formats::Encoding;
use spillway_ops::{Backend, Costs, Device, Error, KeyValueBits, Manifest, Remedy, Result, Shares};
use spillway_scheduler::Loaded;
use spillway_store::{Files, Region};
use wgpu::DeviceType;

use crate::abilities::Abilities;
use crate::context::{ALLOCATOR_BLOCK_BYTES, Context};
use crate::decoders;
use crate::driver::ARGUMENT_BYTES;
use crate::footprint::{Footprint, Hardware};
use crate::machine::Machine;
use crate::stream::Stream;
use crate::watcher::{Fate, Submission, Watcher};
use crate::{platform, work};

/// The most workgroup memory that a kernel uses, which is what Metal allows.
pub(crate) const WORKGROUP_BYTES: usize = 32 << 10;

/// Set to `1`, it has any adapter compute as Apple Silicon does, as far as it can, for benchmarks.
const AS_METAL: &str = "SPILLWAY_GPU_AS_METAL";

/// An open GPU with nothing loaded.
pub struct Gpu {
    info: wgpu::AdapterInfo,
    hardware: Hardware,
    context: Context,
    watcher: Option<Watcher>,
    host_slots: usize,
    bits: KeyValueBits,
}

impl Gpu {
    /// Opens the best adapter: a discrete card, else an integrated one. An adapter that runs on
    /// the CPU is far slower than the CPU back end, and is taken only if `allow_software`.
    pub fn find(allow_software: bool) -> Result<Self> {
        // Drivers unload with the last instance, and NVIDIA's can be loaded only so many times.
        static USED: OnceLock<wgpu::Instance> = OnceLock::new();

        platform::quiet_drivers();
        let instance = USED.get().cloned().unwrap_or_else(|| {
            wgpu::Instance::new(wgpu::InstanceDescriptor {
                // With `WGPU_DEBUG=1` the driver gets each shader's source, as `cargo xtask metal` needs.
                flags: wgpu::InstanceFlags::empty().with_env(),
                ..wgpu::InstanceDescriptor::new_without_display_handle()
            })
        });
        let mut adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
        adapters.sort_by_key(|adapter| preference(&adapter.get_info()));
        let mut first_error = None;
        for adapter in &adapters {
            match check(adapter, allow_software).and_then(|()| Self::open(adapter)) {
                Ok(gpu) => {
                    USED.get_or_init(|| instance);
                    return Ok(gpu);
                }
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| {
            Error::device(
                "no GPU was found.",
                [Remedy::Advice("install its Vulkan driver"), Remedy::Backend("cpu")],
            )
        }))
    }

    pub fn hardware(&self) -> Hardware {
        self.hardware
    }

    /// For tests: behaves as other hardware would. It may only lose abilities and lower limits,
    /// except that any adapter can take quantized weights in integers, and emulate byte products.
    pub fn like(mut self, change: impl FnOnce(&mut Hardware)) -> Self {
        change(&mut self.hardware);
        self
    }

    /// Takes Metal's kernels, but for the size of the matrices: integers without byte products.
    pub fn as_metal(self) -> Self {
        self.like(|it| (it.integers, it.abilities.byte_products) = (true, false))
    }

    /// For tests: `watcher` sees each submission, and decides what becomes of it.
    pub fn with_watcher(
        mut self,
        watcher: impl Fn(Submission) -> Fate + Send + Sync + 'static,
    ) -> Self {
        self.watcher = Some(Arc::new(watcher));
        self
    }

    fn open(adapter: &wgpu::Adapter) -> Result<Self> {
        let (info, limits) = (adapter.get_info(), adapter.limits());
        let context = Context::open(adapter)?;
        let discrete = info.device_type == DeviceType::DiscreteGpu;
        // Kernels address bytes with 32 bits.
        let binding_bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        let binding_bytes = binding_bytes.min(1 << 31) as usize / Region::GRAIN * Region::GRAIN;
        let pins = can_import(&context);
        let hardware = Hardware {
            // A card that does not tell its size can at least hold its largest buffer.
            card_bytes: discrete
                .then(|| platform::card_bytes(&context.driver).unwrap_or(binding_bytes as u64)),
            working_set_bytes: platform::working_set_bytes(&context.driver).filter(|_| !discrete),
            software: info.device_type == DeviceType::Cpu,
            imports: !discrete && pins,
            pins,
            integers: context.abilities.favor_integers(),
            abilities: context.abilities,
            binding_bytes,
            bank_bytes: binding_bytes,
            grain_bytes: match (info.backend, info.device_type) {
                (wgpu::Backend::Dx12, _) => ALLOCATOR_BLOCK_BYTES,
                (wgpu::Backend::Metal, _) | (_, DeviceType::Cpu) => 64 << 10,
                _ => 2 << 20,
            },
            work_limit: if discrete { work::DISCRETE_LIMIT } else { work::INTEGRATED_LIMIT },
        };
        let bits = KeyValueBits::Sixteen;
        let gpu = Self { info, hardware, context, watcher: None, host_slots: 0, bits };
        Ok(if std::env::var_os(AS_METAL).is_some_and(|it| it == "1") {
            gpu.as_metal()
        } else {
            gpu
        })
    }
}

/// Raised whenever a kernel's rounding or the layout of saved state changes.
const NUMERICS_VERSION: u32 = 3;

impl Device for Gpu {
    fn backend(&self) -> &'static str {
        "gpu"
    }

    fn description(&self) -> String {
        format!("{} through {:?}", self.info.name, self.info.backend)
    }

    fn numerics(&self) -> String {
        // The driver compiles the shaders, and chooses which multiplications to fuse.
        let wgpu::AdapterInfo { driver, driver_info, .. } = &self.info;
        let products = if self.hardware.integers { "integers" } else { "floats" };
        let Abilities { byte_products, subgroup_threads, matrix_side } = self.hardware.abilities;
        let units = [usize::from(byte_products), subgroup_threads, matrix_side.unwrap_or(0)];
        let bits = if self.bits == KeyValueBits::Eight { ", 8-bit keys and values" } else { "" };
        format!(
            "gpu {NUMERICS_VERSION} in {products} {units:?}{bits}, {}, {driver} {driver_info}",
            self.description()
        )
    }

    fn set_key_value_bits(&mut self, bits: KeyValueBits) -> bool {
        self.bits = bits;
        true
    }

    fn decodes(&self, encoding: Encoding) -> bool {
        decoders::exists(encoding)
    }

    fn costs(&self, manifest: &Manifest) -> Result<Costs> {
        self.check_encodings(manifest)?;
        Ok(Footprint::new(manifest, self.hardware, self.bits)?.costs)
    }

    fn set_host_slots(&mut self, slots: usize) {
        self.host_slots = slots;
    }

    fn load(
        self: Box<Self>,
        manifest: &Manifest,
        files: Arc<Files>,
        ceiling: Shares,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Box<dyn Backend>> {
        let footprint = Footprint::new(manifest, self.hardware, self.bits)?;
        footprint.check_context(ceiling.most_positions())?;
        let stream = Stream::new(self.context, self.hardware, self.watcher)?;
        let caches = footprint.caches.clone();
        let machine = Machine::load(stream, footprint, manifest, &files, ceiling, progress)?;
        Loaded::boxed(machine, (&caches, &files), ceiling, self.host_slots)
    }
}

/// Lower is better. Only Vulkan tells a card's free memory, so it goes before DirectX.
fn preference(info: &wgpu::AdapterInfo) -> (u8, bool) {
    let kind = match info.device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    };
    (kind, info.backend == wgpu::Backend::Dx12)
}

fn check(adapter: &wgpu::Adapter, allow_software: bool) -> Result<()> {
    let (info, limits) = (adapter.get_info(), adapter.limits());
    let name = info.name;
    if info.device_type == DeviceType::Cpu && !allow_software {
        return Err(Error::device(
            format!("no GPU was found: {name} runs in software."),
            [Remedy::Advice("install the GPU's Vulkan driver"), Remedy::Backend("cpu")],
        ));
    }
    let capable = adapter.features().contains(wgpu::Features::IMMEDIATES)
        && limits.max_immediate_size as usize >= ARGUMENT_BYTES
        && limits.max_compute_workgroup_storage_size as usize >= WORKGROUP_BYTES
        && limits.max_compute_invocations_per_workgroup >= 256
        && limits.max_storage_buffer_binding_size >= 128 << 20;
    capable.then_some(()).ok_or_else(|| {
        Error::device(
            format!("{name} is too limited for the GPU kernels."),
            [Remedy::Advice("update its driver"), Remedy::Backend("cpu")],
        )
    })
}

/// Drivers may offer the import and still refuse memory like the store's, so try it.
#[allow(unsafe_code)]
fn can_import(context: &Context) -> bool {
    Region::new(Region::GRAIN).is_ok_and(|region| {
        // SAFETY: a region is aligned, and the buffer is dropped unused before it.
        unsafe { platform::import(&context.driver, region.as_ptr(), platform::IMPORT_ALIGNMENT) }
            .is_some()
    })
}

#[cfg(test)]
mod tests {
    use spillway_formats::{Encoding, Float};
    use spillway_ops::{Mixture, Operation, Rows};
    use spillway_reference::conformance::Weights;

    use super::*;

    fn gpu() -> Gpu {
        Gpu::find(true).expect("this test needs a GPU adapter")
    }

    fn assert_names_a_fix(result: Result<()>) {
        let Err(Error::Device(fault)) = result else { panic!("{result:?}") };
        assert!(!fault.remedies.is_empty() && !fault.cause.contains('\n'), "{fault:?}");
    }

    #[test]
    #[ignore = "needs a GPU adapter"]
    fn memory_that_the_device_refuses_is_an_error() {
        let gpu = gpu();
        assert_names_a_fix(gpu.context.allocate(1 << 44).map(drop));
    }

    #[test]
    #[ignore = "needs a GPU adapter"]
    fn a_lost_device_is_an_error_from_every_call_that_can_fail() {
        let mut weights = Weights::new(0);
        let expert = weights.expert(32, 32, [Encoding::Float(Float::F32); 3]);
        let mixture = Mixture::plain(vec![expert; 2], 2, true);
        let mixture = weights.mixture(mixture);
        let shares = Shares { tokens: 1, scratch_floats: 66, slots: 2, ..Shares::default() };
        let rows = |start, width| Rows { start, count: 1, width };
        for variant in [|gpu| gpu, |gpu: Gpu| gpu.like(|it| it.imports = false)] {
            let gpu = variant(gpu());
            let driver = gpu.context.driver.clone();
            let loaded = Box::new(gpu).load(&weights.manifest, weights.open(), shares, &mut |_| ());
            let mut backend = loaded.unwrap();
            backend.reserve(shares).unwrap();
            backend.write(rows(0, 66), &[1.0; 66]);
            let pass = [
                Operation::BeginPass { tokens: 1 },
                Operation::Route { mixture, logits: rows(64, 2) },
                Operation::Mix { residual: rows(0, 32), x: rows(32, 32), scale: 1.0 },
            ];
            pass[..2].iter().for_each(|&operation| backend.run(operation).unwrap());
            backend.start();

            driver.fault.set("it was lost");
            let mixed = backend.run(pass[2]);
            assert_names_a_fix(mixed.and_then(|()| backend.read(rows(0, 1), &mut [0.0])));
            backend.write(rows(0, 66), &[1.0; 66]);
            assert_names_a_fix(pass.into_iter().try_for_each(|operation| backend.run(operation)));
            assert_names_a_fix(backend.read(rows(0, 1), &mut [0.0]));
            assert_names_a_fix(backend.reserve(Shares { slots: 1, ..shares }));
        }
    }
}
