//! What the engine does while nothing is asked of it.

use std::time::{Duration, Instant};

use spillway_engine::{Backend, Prompt, Service, Session, Size, Status};

use crate::conversation::*;
use crate::fixtures::*;

fn wait_for(service: &Service, holds: impl Fn(&Status) -> bool) -> Status {
    let start = Instant::now();
    loop {
        let status = service.status();
        if holds(&status) {
            return status;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "{status:?}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn is_full(status: &Status) -> bool {
    status.cached_experts == status.expert_slots && !status.reading_ahead
}

/// A card gets its smallest budget, so that most experts are in its second cache.
pub fn filled_caches_spare_the_disk_and_change_no_answer(backend: Backend) {
    let (model, mut options) = (open(HYBRID), options(backend));
    options.gpu_memory = model.plan(&options).unwrap().minimum_gpu_memory_bytes().map(Size::Bytes);
    let prompt = Prompt::from_tokens(random_tokens(12));
    let answer =
        |session: &mut Session| session.generate(&prompt, &sampling(&model, 4), go_on).unwrap();
    let (cold, mut session) = (answer(&mut load(&model, &options)), load(&model, &options));
    // The wait ends at once, and the filling with it.
    assert_eq!(session.rest_during(|| 7), 7);
    session.fill_caches();
    let filled = answer(&mut session);
    assert_eq!(fingerprint(&filled), fingerprint(&cold));
    // What is left is a sector or two of the embedding for each token.
    let bytes = [filled, cold].map(|answer| answer.stats.disk_bytes_read);
    assert!(bytes[0] <= 15 * 8192 && bytes[0] < bytes[1] / 2, "{bytes:?}");
}

#[test]
fn an_idle_service_fills_its_cache_and_then_reads_no_more() {
    let service = Service::start(load(&open(HYBRID), &options(Backend::Cpu)), 1).unwrap();
    let status = wait_for(&service, is_full);
    assert_eq!(status.cached_experts, status.experts);
    std::thread::sleep(Duration::from_millis(100));
    assert_eq!(service.status().disk_bytes_read, status.disk_bytes_read);
}

#[test]
fn a_cache_that_was_released_stays_empty() {
    let (model, mut options) = (open(HYBRID), options(Backend::Cpu));
    options.idle_release = Some(Duration::from_millis(400));
    let service = Service::start(load(&model, &options), 1).unwrap();
    let released = wait_for(&service, |status| status.expert_slots < status.experts);
    std::thread::sleep(Duration::from_millis(600));
    let status = service.status();
    assert!(released.disk_bytes_read > 0 && status.cached_experts < status.experts / 2);
    assert_eq!(status.disk_bytes_read, released.disk_bytes_read);
}
