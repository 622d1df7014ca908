//! Compiled kernels, and the groups of buffers that they bind.

use std::borrow::Cow;
use std::error::Error;
use std::sync::Arc;

use spillway_ops::Result;
use wgpu::hal::{self, DynBindGroupLayout, DynDevice, DynPipelineLayout};
use wgpu::naga::valid::{Capabilities, ValidationFlags, Validator};
use wgpu::{BufferUses as Uses, InstanceFlags as Flags};

use super::{Buffer, Driver, Owned};
use crate::shaders::Binds;

/// Bytes of arguments that a dispatch carries: the most that every driver allows.
pub const ARGUMENT_BYTES: usize = 128;

const READ: Uses = Uses::STORAGE_READ_ONLY;
const WRITE: Uses = Uses::STORAGE_READ_WRITE;
/// The bindings of each kind of group, in the order of [`Binds`]. The first is every kernel's.
const BINDINGS: [&[Uses]; 3] = [&[WRITE, WRITE, WRITE, READ], &[READ, READ], &[WRITE]];

pub struct Group {
    pub(super) raw: Owned<dyn hal::DynBindGroup>,
    pub(super) buffers: Vec<(Buffer, Uses)>,
    pub(super) kind: Binds,
    _layouts: Arc<Layouts>,
}

pub type BindGroup = Arc<Group>;

pub struct Pipeline {
    pub(super) raw: Owned<dyn hal::DynComputePipeline>,
    pub(super) binds: Binds,
    layouts: Arc<Layouts>,
}

impl Pipeline {
    pub(super) fn layout(&self) -> &dyn DynPipelineLayout {
        &*self.layouts.pipelines[self.binds as usize]
    }
}

/// For each of [`Binds`].
pub struct Layouts {
    pipelines: Vec<Owned<dyn DynPipelineLayout>>,
    groups: Vec<Owned<dyn DynBindGroupLayout>>,
    driver: Arc<Driver>,
}

impl Layouts {
    pub fn new(driver: &Arc<Driver>) -> Result<Arc<Self>> {
        let mut it = Self { pipelines: Vec::new(), groups: Vec::new(), driver: driver.clone() };
        for bindings in BINDINGS {
            it.groups.push(group_layout(driver, bindings)?);
            let both = [&it.groups[0], &it.groups[it.groups.len() - 1]].map(|it| Some(&**it));
            let wanted = hal::PipelineLayoutDescriptor {
                label: None,
                flags: hal::PipelineLayoutFlags::empty(),
                bind_group_layouts: &both[..it.groups.len().min(2)],
                immediate_size: ARGUMENT_BYTES as u32,
            };
            // SAFETY: the groups are this device's, and it was opened with room for the arguments.
            let raw =
                driver.fault.note(unsafe { driver.device.create_pipeline_layout(&wanted) })?;
            it.pipelines.push(Owned::new(driver, raw, <dyn DynDevice>::destroy_pipeline_layout));
        }
        Ok(Arc::new(it))
    }

    /// Each range is a buffer, an offset that a binding may start at, and a length that it may have.
    pub fn bind(
        self: &Arc<Self>,
        kind: Binds,
        ranges: &[(&Buffer, usize, usize)],
    ) -> Result<BindGroup> {
        let (driver, uses) = (&self.driver, BINDINGS[kind as usize]);
        assert_eq!(ranges.len(), uses.len());
        let buffers = Vec::from_iter(ranges.iter().map(|&(buffer, offset, bytes)| {
            assert!(offset + bytes <= buffer.bytes());
            let size = wgpu::BufferSize::new(bytes as u64).expect("a binding is not empty");
            hal::BufferBinding::new_unchecked(buffer.raw(), offset as u64, size)
        }));
        let entry = |binding| hal::BindGroupEntry { binding, resource_index: binding, count: 1 };
        let wanted = hal::BindGroupDescriptor {
            label: None,
            layout: &*self.groups[kind as usize],
            buffers: &buffers,
            entries: &Vec::from_iter((0..uses.len() as u32).map(entry)),
            samplers: &[],
            textures: &[],
            acceleration_structures: &[],
            external_textures: &[],
        };
        // SAFETY: the ranges lie in their buffers, which the group keeps, and match its layout.
        let raw = driver.fault.note(unsafe { driver.device.create_bind_group(&wanted) })?;
        Ok(Arc::new(Group {
            raw: Owned::new(driver, raw, <dyn DynDevice>::destroy_bind_group),
            buffers: ranges.iter().zip(uses).map(|(range, &it)| (range.0.clone(), it)).collect(),
            kind,
            _layouts: self.clone(),
        }))
    }

    /// # Safety
    /// The source must use only what the device was opened with, and bind what `binds` says. It
    /// runs without checks, so its loops must end, and its addresses and divisors be valid.
    pub unsafe fn compile(
        self: &Arc<Self>,
        source: &str,
        entry_point: &str,
        binds: Binds,
    ) -> Result<Pipeline, Box<dyn Error>> {
        let module = wgpu::naga::front::wgsl::parse_str(source)?;
        let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module)?;
        // With `WGPU_DEBUG=1` the driver gets the source too, as `cargo xtask metal` needs.
        let is_debugged = Flags::empty().with_env().contains(Flags::DEBUG);
        let debug_source = is_debugged.then(|| hal::DebugSource {
            file_name: entry_point.to_owned().into(),
            source_code: source.to_owned().into(),
        });
        let shader = hal::NagaShader { module: Cow::Owned(module), info, debug_source };
        let (label, runtime_checks) = (Some(entry_point), wgpu::ShaderRuntimeChecks::unchecked());
        let (driver, wanted) =
            (&self.driver, hal::ShaderModuleDescriptor { label, runtime_checks });
        // SAFETY: the module is valid, and the caller vouches for the rest.
        let raw = unsafe {
            let module =
                driver.device.create_shader_module(&wanted, hal::ShaderInput::Naga(shader))?;
            let module = Owned::new(driver, module, <dyn DynDevice>::destroy_shader_module);
            driver.device.create_compute_pipeline(&hal::ComputePipelineDescriptor {
                label,
                layout: &*self.pipelines[binds as usize],
                stage: hal::ProgrammableStage {
                    module: &*module,
                    entry_point,
                    constants: &Default::default(),
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            })?
        };
        let raw = Owned::new(driver, raw, <dyn DynDevice>::destroy_compute_pipeline);
        Ok(Pipeline { raw, binds, layouts: self.clone() })
    }
}

fn group_layout(driver: &Arc<Driver>, bindings: &[Uses]) -> Result<Owned<dyn DynBindGroupLayout>> {
    let entry = |(binding, &usage): (u32, &Uses)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty: wgpu::BufferBindingType::Storage { read_only: usage == READ },
            has_dynamic_offset: false,
            min_binding_size: None,
        },
        count: None,
    };
    let entries = &Vec::from_iter((0..).zip(bindings).map(entry));
    let flags = hal::BindGroupLayoutFlags::empty();
    let wanted = hal::BindGroupLayoutDescriptor { label: None, flags, entries };
    // SAFETY: the entries are in order, and fewer than any device's limit.
    let raw = driver.fault.note(unsafe { driver.device.create_bind_group_layout(&wanted) })?;
    Ok(Owned::new(driver, raw, <dyn DynDevice>::destroy_bind_group_layout))
}
