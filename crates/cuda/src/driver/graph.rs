//! Launches of kernels, made one by one or as a graph.

use std::ptr::null_mut;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys;
use spillway_ops::Result;

use super::{Card, Function, Stream};

/// The shape of a launch.
#[derive(Clone, Copy)]
pub struct Launch {
    pub function: Function,
    pub blocks: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Launch {
    pub fn new(function: Function, threads: usize) -> Self {
        Self { function, blocks: [0, 1, 1], threads, shared_bytes: 0 }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    function: u64,
    blocks: [u32; 3],
    threads: u32,
    shared_bytes: u32,
    argument_words: u32,
}

/// Launches and their arguments, packed so that two runs of them are quick to compare.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Launches {
    fingerprint: u64,
    count: usize,
    words: Vec<u64>,
}

impl Launches {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn clear(&mut self) {
        self.words.clear();
        (self.fingerprint, self.count) = (0, 0);
    }

    /// `arguments` are the kernel's one parameter. It may touch only the card's memory and
    /// [`super::Pinned`] memory, so a wrong address cannot harm the host.
    pub fn push<A: Pod>(&mut self, launch: Launch, arguments: &A) {
        let arguments: &[u64] = bytemuck::cast_slice(std::slice::from_ref(arguments));
        let header = Header {
            function: launch.function.0 as u64,
            blocks: launch.blocks.map(|blocks| blocks as u32),
            threads: launch.threads as u32,
            shared_bytes: launch.shared_bytes as u32,
            argument_words: arguments.len() as u32,
        };
        self.words.extend(bytemuck::cast::<_, [u64; 4]>(header));
        self.words.extend(arguments);
        self.fingerprint =
            arguments.iter().fold(self.fingerprint, |all, word| all.rotate_left(7) ^ word);
        self.count += 1;
    }

    fn for_each(
        &self,
        mut visit: impl FnMut(&sys::CUDA_KERNEL_NODE_PARAMS) -> Result<()>,
    ) -> Result<()> {
        let mut words = self.words.as_slice();
        while let Some((&header, rest)) = words.split_first_chunk::<4>() {
            let header: Header = bytemuck::cast(header);
            let mut argument = rest.as_ptr().cast_mut().cast();
            visit(&sys::CUDA_KERNEL_NODE_PARAMS {
                func: header.function as sys::CUfunction,
                gridDimX: header.blocks[0],
                gridDimY: header.blocks[1],
                gridDimZ: header.blocks[2],
                blockDimX: header.threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: header.shared_bytes,
                kernelParams: &mut argument,
                extra: null_mut(),
                kern: null_mut(),
                ctx: null_mut(),
            })?;
            words = &rest[header.argument_words as usize..];
        }
        Ok(())
    }

    pub fn start(&self, stream: &Stream) -> Result<()> {
        self.for_each(|kernel| {
            // SAFETY: the driver copies the argument before it returns.
            stream.card.call(|| unsafe {
                sys::cuLaunchKernel(
                    kernel.func,
                    kernel.gridDimX,
                    kernel.gridDimY,
                    kernel.gridDimZ,
                    kernel.blockDimX,
                    1,
                    1,
                    kernel.sharedMemBytes,
                    stream.handle,
                    kernel.kernelParams,
                    null_mut(),
                )
            })
        })
    }
}

/// An edge whose later kernel starts when the earlier one admits it, and waits for it by itself.
const OVERLAP: sys::CUgraphEdgeData = sys::CUgraphEdgeData {
    from_port: sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
    to_port: 0,
    type_: sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8,
    reserved: [0; 5],
};

/// Launches that start with one call, and follow each other without the host.
pub struct Graph {
    card: Arc<Card>,
    handle: sys::CUgraphExec,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Graph {}

impl Graph {
    pub fn new(card: &Arc<Card>, launches: &Launches) -> Result<Self> {
        let (mut draft, mut handle, mut last) = (null_mut(), null_mut(), null_mut());
        // SAFETY: the results go to locals, the driver copies each argument, an instance does
        // not need its draft, and a driver that `overlaps` has edges with data.
        unsafe {
            card.call(|| sys::cuGraphCreate(&mut draft, 0))?;
            let added = launches.for_each(|kernel| {
                let before: sys::CUgraphNode = last;
                let waits = !before.is_null() && !card.overlaps;
                let (after, count) =
                    if waits { (&raw const before, 1) } else { (std::ptr::null(), 0) };
                card.call(|| sys::cuGraphAddKernelNode_v2(&mut last, draft, after, count, kernel))?;
                if waits || before.is_null() {
                    return Ok(());
                }
                card.call(|| sys::cuGraphAddDependencies_v2(draft, &before, &last, &OVERLAP, 1))
            });
            let made = added.and_then(|()| {
                card.call(|| sys::cuGraphInstantiateWithFlags(&mut handle, draft, 0))
            });
            sys::cuGraphDestroy(draft);
            made.map(|()| Self { card: card.clone(), handle })
        }
    }

    pub fn start(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both are alive.
        self.card.call(|| unsafe { sys::cuGraphLaunch(self.handle, stream.handle) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the driver frees a running graph only once it has ended.
        let _ = self.card.call(|| unsafe { sys::cuGraphExecDestroy(self.handle) });
    }
}
