//! Launches `copy.wgsl`.

use super::product::QUAD_BYTES;
use super::{MOST_WORKGROUPS, THREADS};
use crate::backend::Launcher;
use crate::shaders::Shader;
use crate::state::Home;

impl Launcher<'_> {
    pub fn copy_state(&mut self, from: &Home, to: &Home) {
        assert_eq!(from.bytes, to.bytes);
        if from.buffer != to.buffer {
            return self.stream.copy(
                (&from.buffer, from.offset),
                (&to.buffer, to.offset),
                to.bytes,
            );
        }
        let [source, destination, quads] =
            [from.offset, to.offset, to.bytes].map(|bytes| bytes / QUAD_BYTES);
        let groups = quads.div_ceil(THREADS).min(MOST_WORKGROUPS);
        let arguments = [source, destination, quads, groups * THREADS].map(|word| word as u32);
        self.stream.dispatch(Shader::CopyState, Some(&to.whole_buffer), &arguments, [groups, 1, 1]);
    }
}
