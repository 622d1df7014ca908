//! llama.cpp's one-token product, through a build of `tools/llama_products.cpp`.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use spillway_formats::Matrix;
use spillway_store::Files;

/// Each engine's threads spin for a moment after their work.
const REST: Duration = Duration::from_millis(20);

pub struct Peer {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Peer {
    /// `None` if GGUF lacks the matrix's encoding.
    pub fn start(
        program: &Path,
        files: &Files,
        matrix: &Matrix,
        copies: usize,
        threads: usize,
    ) -> Option<Self> {
        let kind = matrix.encoding.format().gguf_id? as usize;
        let mut child = Command::new(program)
            .args(
                [kind, matrix.rows, matrix.columns, copies, threads]
                    .map(|number| number.to_string()),
            )
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("the peer's program");
        let answers = BufReader::new(child.stdout.take().expect("a pipe"));
        let (mut peer, mut bytes) = (Self { child, answers }, vec![0; matrix.bytes()]);
        files.read(matrix.planes[0], &mut bytes).expect("a file that was just written");
        peer.send(&bytes);
        peer.seconds_each();
        Some(peer)
    }

    pub fn seconds_each(&mut self) -> f64 {
        let mut line = String::new();
        std::thread::sleep(REST);
        self.send(b"\n");
        self.answers.read_line(&mut line).expect("the peer's answer");
        std::thread::sleep(REST);
        line.trim().parse().expect("a number of seconds")
    }

    fn send(&mut self, bytes: &[u8]) {
        self.child.stdin.as_mut().expect("a pipe").write_all(bytes).expect("a peer that reads");
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // This closes its input, which ends it.
        self.child.wait().expect("a child");
    }
}
