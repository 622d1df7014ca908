//! An open device: its buffers, its bind groups, its pipelines, and its first failure.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use spillway_ops::{Error, Remedy, Result};
use wgpu::{BindGroup, BindGroupLayout, BindingResource, Buffer, ComputePipeline};

use crate::platform;
use crate::shaders::{Binds, Shader};

/// Bytes of arguments that a dispatch carries: the most that every driver allows.
pub const ARGUMENT_BYTES: usize = 128;

/// The smallest block that wgpu's allocator can be told to take from the driver.
pub const ALLOCATOR_BLOCK_BYTES: usize = 4 << 20;

/// The first thing that went wrong on the device. Nothing runs after it.
#[derive(Clone, Default)]
pub struct Fault(Arc<OnceLock<String>>);

impl Fault {
    pub fn set(&self, cause: impl Display) {
        self.0.get_or_init(|| cause.to_string().split_whitespace().collect::<Vec<_>>().join(" "));
    }

    pub fn check(&self) -> Result<()> {
        self.0.get().map_or(Ok(()), |cause| {
            Err(Error::device(
                format!("the GPU failed: {cause}."),
                [Remedy::Advice("try again with a smaller budget"), Remedy::Backend("cpu")],
            ))
        })
    }
}

pub struct Context {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub fault: Fault,
    /// The budget that its buffers count against.
    less_memory: Remedy,
    common_layout: BindGroupLayout,
    weights_layout: BindGroupLayout,
    state_layout: BindGroupLayout,
    pipelines: HashMap<Shader, ComputePipeline>,
}

impl Context {
    pub fn open(adapter: &wgpu::Adapter) -> Result<Self> {
        let block_bytes = ALLOCATOR_BLOCK_BYTES as u64;
        let wanted = wgpu::DeviceDescriptor {
            required_features: wgpu::Features::IMMEDIATES,
            required_limits: adapter.limits(),
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: block_bytes..block_bytes,
            },
            ..Default::default()
        };
        let (device, queue) = platform::open(adapter, &wanted)
            .map_or_else(|| pollster::block_on(adapter.request_device(&wanted)), Ok)
            .map_err(|cause| {
                let name = adapter.get_info().name;
                Error::device(
                    format!("cannot open {name}: {cause}."),
                    [Remedy::Advice("update its driver"), Remedy::Backend("cpu")],
                )
            })?;

        let fault = Fault::default();
        let (on_error, on_loss) = (fault.clone(), fault.clone());
        device.on_uncaptured_error(Arc::new(move |error| on_error.set(error)));
        device.set_device_lost_callback(move |_, why| on_loss.set(format!("it was lost ({why})")));
        Ok(Self {
            less_memory: match adapter.get_info().device_type {
                wgpu::DeviceType::DiscreteGpu => Remedy::LessCardMemory,
                _ => Remedy::LessMemory,
            },
            common_layout: layout(&device, &[false, false, false, true]),
            weights_layout: layout(&device, &[true, true]),
            state_layout: layout(&device, &[false]),
            pipelines: HashMap::new(),
            device,
            queue,
            fault,
        })
    }

    /// A buffer for kernels, with unspecified contents.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let bytes = bytes.max(1).next_multiple_of(16);
        let buffer = platform::allocate(&self.device, bytes)
            .unwrap_or_else(|| Ok(self.device.create_buffer(&platform::storage(bytes))))
            .map_err(|cause| {
                Error::device(
                    format!("the GPU refused {bytes} bytes of memory: {cause}."),
                    [self.less_memory],
                )
            })?;
        self.fault.check().map(|()| buffer)
    }

    /// A buffer that the host writes, and which comes mapped, or one that it reads.
    pub fn transfer_buffer(&self, bytes: usize, is_upload: bool) -> Buffer {
        use wgpu::BufferUsages as Usages;
        let usage = if is_upload {
            Usages::MAP_WRITE | Usages::COPY_SRC
        } else {
            Usages::MAP_READ | Usages::COPY_DST
        };
        let (size, mapped_at_creation) = (bytes as u64, is_upload);
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation,
        })
    }

    /// The arena, the control words, the rounded inputs and the vectors, which every kernel sees.
    pub fn bind_common(&self, buffers: [&Buffer; 4]) -> BindGroup {
        self.bind(&self.common_layout, buffers.map(Buffer::as_entire_binding))
    }

    pub fn bind_weights(&self, buffer: &Buffer) -> BindGroup {
        self.bind(&self.weights_layout, [buffer; 2].map(Buffer::as_entire_binding))
    }

    pub fn bind_state(&self, buffer: &Buffer, offset: usize, bytes: usize) -> BindGroup {
        let size = wgpu::BufferSize::new(bytes as u64);
        let range = wgpu::BufferBinding { buffer, offset: offset as u64, size };
        self.bind(&self.state_layout, [BindingResource::Buffer(range)])
    }

    fn bind<const N: usize>(
        &self,
        layout: &BindGroupLayout,
        resources: [BindingResource; N],
    ) -> BindGroup {
        let entries: Vec<_> = (0..)
            .zip(resources)
            .map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource })
            .collect();
        let descriptor = wgpu::BindGroupDescriptor { label: None, layout, entries: &entries };
        self.device.create_bind_group(&descriptor)
    }

    /// Compiles `shader` the first time that it is asked for.
    pub fn pipeline(&mut self, shader: Shader) -> &ComputePipeline {
        if !self.pipelines.contains_key(&shader) {
            self.pipelines.insert(shader, self.compile(shader));
        }
        &self.pipelines[&shader]
    }

    #[allow(unsafe_code)]
    fn compile(&self, shader: Shader) -> ComputePipeline {
        let source = wgpu::ShaderSource::Wgsl(shader.source().into());
        let entry_point = shader.entry_point();
        let label = Some(&*entry_point);
        // SAFETY: every loop is bounded and no divisor is zero. Addresses come from rows that
        // `Arena::address` checked against the arena, from shapes that the launches assert, from
        // picks, which `route` makes in range whatever the logits are, and from groups of
        // positions, which attention clamps.
        let module = unsafe {
            let descriptor = wgpu::ShaderModuleDescriptor { label, source };
            self.device
                .create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked())
        };
        let common = Some(&self.common_layout);
        let layout = self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &match shader.binds() {
                Binds::Nothing => vec![common],
                Binds::Weights => vec![common, Some(&self.weights_layout)],
                Binds::State => vec![common, Some(&self.state_layout)],
            },
            immediate_size: ARGUMENT_BYTES as u32,
        });
        self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&layout),
            module: &module,
            entry_point: label,
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        })
    }
}

fn layout(device: &wgpu::Device, read_only: &[bool]) -> BindGroupLayout {
    let entry = |(binding, &read_only): (u32, &bool)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty: wgpu::BufferBindingType::Storage { read_only },
            has_dynamic_offset: false,
            min_binding_size: None,
        },
        count: None,
    };
    let entries: Vec<_> = (0..).zip(read_only).map(entry).collect();
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    })
}
