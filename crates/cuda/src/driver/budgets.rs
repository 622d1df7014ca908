//! What Windows lets this process have of a card and of pinned memory, also under WSL.
//!
//! Past the card's budget Windows pages to the host's memory without a word, and that budget may be
//! less than CUDA calls free. The declarations are those of `d3dkmthk.h`, which Windows exports from
//! `gdi32.dll` and WSL from `libdxcore.so`.

use std::ffi::c_void;
use std::ptr::null_mut;

use libloading::Library;

/// What the driver may still need to pin for itself, since its calls fail once nothing is left.
const DRIVER_PINNED_BYTES: u64 = 512 << 20;

/// `KMTQAITYPE_ADAPTERADDRESS`. Under WSL, CUDA's identifier of an adapter may not be the system's.
const PCI_ADDRESS: u32 = 6;

#[derive(Clone, Copy)]
enum Segment {
    Card = 0,
    Pinned = 1,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Adapter {
    handle: u32,
    rest: [u32; 4],
}

#[repr(C)]
struct Adapters {
    count: u32,
    list: *mut Adapter,
}

#[repr(C)]
struct AdapterQuery {
    adapter: u32,
    kind: u32,
    answer: *mut c_void,
    answer_bytes: u32,
}

#[derive(Default)]
#[repr(C)]
struct MemoryQuery {
    /// Zero for this one.
    process: usize,
    adapter: u32,
    segment: u32,
    budget_bytes: u64,
    used_bytes: u64,
    reservations: [u64; 2],
    physical_adapter: u32,
}

/// A call that gives zero if it succeeds.
type Call<T> = unsafe extern "system" fn(*mut T) -> i32;

struct Calls {
    open_adapters: Call<Adapters>,
    query_adapter: Call<AdapterQuery>,
    query_memory: Call<MemoryQuery>,
    close_adapter: Call<u32>,
    _library: Option<Library>,
}

impl Calls {
    fn load() -> Option<Self> {
        // SAFETY: these are the system's libraries, and the types are those of its header. The
        // library stays loaded as long as the calls are kept.
        unsafe {
            let library =
                Library::new(if cfg!(windows) { "gdi32.dll" } else { "libdxcore.so" }).ok()?;
            Some(Self {
                open_adapters: *library.get("D3DKMTEnumAdapters2").ok()?,
                query_adapter: *library.get("D3DKMTQueryAdapterInfo").ok()?,
                query_memory: *library.get("D3DKMTQueryVideoMemoryInfo").ok()?,
                close_adapter: *library.get("D3DKMTCloseAdapter").ok()?,
                _library: Some(library),
            })
        }
    }

    /// Each one must be closed.
    fn adapters(&self) -> Option<Vec<Adapter>> {
        let mut adapters = Adapters { count: 0, list: null_mut() };
        // SAFETY: without a list it gives only a count, and then it fills no more than that.
        let open =
            |adapters: &mut _| (unsafe { (self.open_adapters)(adapters) } == 0).then_some(());
        open(&mut adapters)?;
        let mut list = vec![Adapter::default(); adapters.count as usize];
        adapters.list = list.as_mut_ptr();
        open(&mut adapters)?;
        list.truncate(adapters.count as usize);
        Some(list)
    }

    /// The numbers of its bus and its device.
    fn pci_address(&self, adapter: u32) -> Option<[usize; 2]> {
        let mut address = [0_u32; 3];
        let (answer, answer_bytes) = (address.as_mut_ptr().cast(), size_of_val(&address) as u32);
        let mut query = AdapterQuery { adapter, kind: PCI_ADDRESS, answer, answer_bytes };
        // SAFETY: the answer has the size that the query says.
        let status = unsafe { (self.query_adapter)(&mut query) };
        (status == 0).then_some([address[0] as usize, address[1] as usize])
    }

    fn close(&self, mut adapter: u32) {
        // SAFETY: it only reads the handle.
        unsafe { (self.close_adapter)(&mut adapter) };
    }
}

/// The budgets for one card. They change as other programs come and go.
pub struct Budgets {
    /// Nothing on a system that sets none.
    adapter: Option<(Calls, u32)>,
}

impl Budgets {
    /// For the card with these numbers of its PCI bus and device.
    pub fn find(pci_address: [usize; 2]) -> Self {
        Self::through(Calls::load(), pci_address)
    }

    fn through(calls: Option<Calls>, pci_address: [usize; 2]) -> Self {
        let find = |calls: Calls| {
            let mut found = None;
            for Adapter { handle, .. } in calls.adapters()? {
                if found.is_none() && calls.pci_address(handle) == Some(pci_address) {
                    found = Some(handle);
                } else {
                    calls.close(handle);
                }
            }
            Some((calls, found?))
        };
        Self { adapter: calls.and_then(find) }
    }

    /// How much of the `free_bytes` that CUDA reports can be used without paging.
    pub fn usable_bytes(&self, free_bytes: usize) -> usize {
        self.left_bytes(Segment::Card).map_or(free_bytes, |left| free_bytes.min(left as usize))
    }

    /// How much more of the host's memory may be pinned, if there is a limit.
    pub fn pinnable_bytes(&self) -> Option<u64> {
        self.left_bytes(Segment::Pinned).map(|left| left.saturating_sub(DRIVER_PINNED_BYTES))
    }

    fn left_bytes(&self, segment: Segment) -> Option<u64> {
        let &(ref calls, adapter) = self.adapter.as_ref()?;
        let mut query = MemoryQuery { adapter, segment: segment as u32, ..MemoryQuery::default() };
        // SAFETY: it writes to a local.
        let status = unsafe { (calls.query_memory)(&mut query) };
        // No budget at all is a system that keeps none.
        (status == 0 && query.budget_bytes > 0)
            .then(|| query.budget_bytes.saturating_sub(query.used_bytes))
    }
}

impl Drop for Budgets {
    fn drop(&mut self) {
        if let Some((calls, adapter)) = &self.adapter {
            calls.close(*adapter);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;

    const GIB: u64 = 1 << 30;
    const CARD: [usize; 2] = [3, 0];
    /// Each adapter's bus: a processor's graphics, the card, and a software one that has none.
    const BUSES: [Option<u32>; 3] = [Some(0), Some(3), None];

    thread_local! {
        static OPEN: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) };
        /// The card's budget and use in each segment, or nothing if the call fails.
        static MEMORY: Cell<Option<[[u64; 2]; 2]>> = const { Cell::new(None) };
    }

    unsafe extern "system" fn open_adapters(adapters: *mut Adapters) -> i32 {
        // SAFETY: the caller gives a valid query, here and in the three below.
        let adapters = unsafe { &mut *adapters };
        if adapters.list.is_null() {
            // Windows answers with an upper bound.
            adapters.count = 8;
            return 0;
        }
        adapters.count = BUSES.len() as u32;
        for handle in 0..adapters.count {
            // SAFETY: there is room for eight.
            unsafe { (*adapters.list.add(handle as usize)).handle = handle };
            OPEN.with_borrow_mut(|open| open.push(handle));
        }
        0
    }

    unsafe extern "system" fn query_adapter(query: *mut AdapterQuery) -> i32 {
        // SAFETY: as above.
        let query = unsafe { &*query };
        let (Some(bus), 6, 12) = (BUSES[query.adapter as usize], query.kind, query.answer_bytes)
        else {
            return -1;
        };
        // SAFETY: the answer has twelve bytes.
        unsafe { query.answer.cast::<[u32; 3]>().write([bus, 0, 0]) };
        0
    }

    unsafe extern "system" fn query_memory(query: *mut MemoryQuery) -> i32 {
        // SAFETY: as above.
        let query = unsafe { &mut *query };
        let (Some(memory), 1) = (MEMORY.get(), query.adapter) else { return -1 };
        [query.budget_bytes, query.used_bytes] = memory[query.segment as usize];
        0
    }

    unsafe extern "system" fn close_adapter(adapter: *mut u32) -> i32 {
        // SAFETY: as above.
        let adapter = unsafe { *adapter };
        OPEN.with_borrow_mut(|open| open.retain(|&handle| handle != adapter));
        0
    }

    fn fake(pci_address: [usize; 2]) -> Budgets {
        let calls =
            Calls { open_adapters, query_adapter, query_memory, close_adapter, _library: None };
        Budgets::through(Some(calls), pci_address)
    }

    /// With 7 GiB free according to CUDA.
    fn limits(budgets: &Budgets) -> (u64, Option<u64>) {
        (budgets.usable_bytes(7 << 30) as u64, budgets.pinnable_bytes())
    }

    #[test]
    fn the_cards_own_budgets_bound_its_memory_and_the_pinning() {
        let budgets = fake(CARD);
        assert_eq!(OPEN.with_borrow(Vec::clone), [1]);
        MEMORY.set(Some([[6 * GIB, GIB], [16 * GIB, 2 * GIB]]));
        assert_eq!(limits(&budgets), (5 * GIB, Some(13 * GIB + GIB / 2)));
        MEMORY.set(Some([[9 * GIB, GIB], [16 * GIB, 16 * GIB - 1]]));
        assert_eq!(limits(&budgets), (7 * GIB, Some(0)));
        // A game has started, and both have fallen below what is in use.
        MEMORY.set(Some([[GIB, 2 * GIB]; 2]));
        assert_eq!(limits(&budgets), (0, Some(0)));
        drop(budgets);
        assert!(OPEN.with_borrow(Vec::is_empty));
    }

    #[test]
    fn a_system_that_does_not_answer_sets_no_limit() {
        for (memory, card) in [(None, CARD), (Some([[0; 2]; 2]), CARD), (Some([[9, 1]; 2]), [4, 0])]
        {
            MEMORY.set(memory);
            assert_eq!(limits(&fake(card)), (7 * GIB, None));
            assert!(OPEN.with_borrow(Vec::is_empty));
        }
    }
}
