//! Which copy of the model a read goes to.

use spillway_formats::FileId;

use crate::queue::Request;
use crate::{Files, MOST_COPIES};

/// Each read goes to the copy that has the fewest open, so a faster disk gets more of them.
pub(crate) struct Disks {
    open_reads: Vec<usize>,
    files_per_copy: usize,
    /// Copies that are equally busy take turns.
    last: usize,
}

impl Disks {
    pub fn new(files: &Files) -> Self {
        let (copies, files_per_copy) = files.copies();
        Self { open_reads: vec![0; copies], files_per_copy, last: 0 }
    }

    /// Points a request at a copy, and notes that in its ticket.
    pub fn route(&mut self, mut request: Request) -> Request {
        let copies = self.open_reads.len();
        let in_turn = (1..=copies).map(|step| (self.last + step) % copies);
        self.last = in_turn.min_by_key(|&copy| self.open_reads[copy]).expect("there is a copy");
        self.open_reads[self.last] += 1;
        request.read.file = FileId(request.read.file.0 + (self.last * self.files_per_copy) as u32);
        request.ticket = request.ticket * MOST_COPIES + self.last;
        request
    }

    /// Notes that a read has ended, and gives the ticket that it had before it was routed.
    pub fn complete(&mut self, ticket: usize) -> usize {
        self.open_reads[ticket % MOST_COPIES] -= 1;
        ticket / MOST_COPIES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_disks_take_turns_and_a_busy_one_is_passed_over() {
        let mut disks = Disks { open_reads: vec![0; 2], files_per_copy: 3, last: 1 };
        let request =
            Request { read: Default::default(), destination: std::ptr::null_mut(), ticket: 5 };
        let mut files = |finishes: fn(u32) -> bool| {
            [(); 4].map(|()| {
                let Request { read, ticket, .. } = disks.route(request);
                assert!(!finishes(read.file.0) || disks.complete(ticket) == 5);
                read.file.0
            })
        };
        assert_eq!(files(|_| true), [0, 3, 0, 3]);
        assert_eq!(files(|file| file == 3), [0, 3, 3, 3]);
    }
}
