//! An open device: where its buffers come from, and its pipelines.

use std::collections::HashMap;
use std::sync::Arc;

use spillway_ops::{Error, Remedy, Result};

use crate::abilities::Abilities;
use crate::driver::{BindGroup, Buffer, Driver, Layouts, Pipeline};
use crate::platform;
use crate::shaders::{Binds, Shader};

/// The smallest block that wgpu's allocator can be told to take from the driver.
pub const ALLOCATOR_BLOCK_BYTES: usize = 4 << 20;

pub struct Context {
    pub driver: Arc<Driver>,
    /// What the shaders may use: at most what the device was opened with.
    pub abilities: Abilities,
    /// The budget that its buffers count against.
    less_memory: Remedy,
    most_buffer_bytes: u64,
    layouts: Arc<Layouts>,
    pipelines: HashMap<Shader, Arc<Pipeline>>,
}

impl Context {
    pub fn open(adapter: &wgpu::Adapter) -> Result<Self> {
        let (block_bytes, abilities) = (ALLOCATOR_BLOCK_BYTES as u64, Abilities::of(adapter));
        let hints = wgpu::MemoryHints::Manual {
            suballocated_device_memory_block_size: block_bytes..block_bytes,
        };
        let opened = platform::open(adapter, abilities.features(), &hints).map_err(|cause| {
            let name = adapter.get_info().name;
            Error::device(
                format!("cannot open {name}: {cause}."),
                [Remedy::Advice("update its driver"), Remedy::Backend("cpu")],
            )
        })?;
        let driver = Driver::new(opened);
        Ok(Self {
            less_memory: match adapter.get_info().device_type {
                wgpu::DeviceType::DiscreteGpu => Remedy::LessCardMemory,
                _ => Remedy::LessMemory,
            },
            most_buffer_bytes: adapter.limits().max_buffer_size,
            layouts: Layouts::new(&driver)?,
            pipelines: HashMap::new(),
            abilities,
            driver,
        })
    }

    /// A buffer for kernels, with unspecified contents.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.driver.fault.check()?;
        let bytes = bytes.max(1).next_multiple_of(16);
        let buffer = if bytes as u64 > self.most_buffer_bytes {
            Err("that is more than a buffer can have".into())
        } else {
            platform::allocate(&self.driver, bytes)
                .unwrap_or_else(|| Buffer::new(&self.driver, bytes).map_err(|it| it.to_string()))
        };
        buffer.map_err(|cause| {
            let cause = format!("the GPU refused {bytes} bytes of memory: {cause}.");
            Error::device(cause, [self.less_memory])
        })
    }

    /// The arena, the control words, the rounded inputs and the vectors, which every kernel sees.
    pub fn bind_common(&self, buffers: [&Buffer; 4]) -> Result<BindGroup> {
        self.layouts.bind(Binds::Nothing, &buffers.map(|buffer| (buffer, 0, buffer.bytes())))
    }

    pub fn bind_weights(&self, buffer: &Buffer) -> Result<BindGroup> {
        self.layouts.bind(Binds::Weights, &[(buffer, 0, buffer.bytes()); 2])
    }

    pub fn bind_state(&self, buffer: &Buffer, offset: usize, bytes: usize) -> Result<BindGroup> {
        self.layouts.bind(Binds::State, &[(buffer, offset, bytes.max(4))])
    }

    /// Compiles `shader` the first time that it is asked for.
    #[allow(unsafe_code)]
    pub fn pipeline(&mut self, shader: Shader) -> Result<Arc<Pipeline>> {
        if let Some(pipeline) = self.pipelines.get(&shader) {
            return Ok(pipeline.clone());
        }
        let (source, name) = (shader.source(self.abilities), shader.entry_point());
        // SAFETY: every loop is bounded and no divisor is zero. Addresses come from rows that
        // `Arena::address` checked against the arena, from shapes that the launches assert, from
        // picks, which `route` makes in range whatever the logits are, and from groups of
        // positions, which attention clamps.
        let compiled = unsafe { self.layouts.compile(&source, &name, shader.binds()) };
        let compiled = compiled.map_err(|cause| format!("it cannot compile `{name}` ({cause})"));
        let pipeline = Arc::new(self.driver.fault.note(compiled)?);
        self.pipelines.insert(shader, pipeline.clone());
        Ok(pipeline)
    }
}
