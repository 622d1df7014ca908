//! Many callers at once.

use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::time::Duration;

use spillway_engine::{
    Answer, Backend, ChatOptions, ErrorKind, Event, FinishReason, Listener, Message, Model,
    Options, Prompt, RequestState, Result, Role, Service, Size, StateOptions, Ticket,
};

use crate::conversation::*;
use crate::fixtures::*;

/// Passes on the answer. With a gate, the engine waits at each event until the test takes it.
struct Caller {
    gate: Option<SyncSender<()>>,
    answer: Sender<Result<Answer>>,
}

impl Listener for Caller {
    fn event(&mut self, event: Event) {
        if let (Some(gate), Event::Token(_) | Event::Prefill { .. }) = (&self.gate, event) {
            let _ = gate.send(());
        }
    }

    fn finished(&mut self, answer: Result<Answer>) {
        let _ = self.answer.send(answer);
    }
}

struct Pending {
    ticket: Ticket,
    answer: Receiver<Result<Answer>>,
}

impl Pending {
    fn wait(self) -> Answer {
        self.answer.recv().unwrap().unwrap()
    }
}

fn submit(
    service: &Service,
    prompt: Prompt,
    tokens: usize,
    gate: Option<SyncSender<()>>,
) -> Result<Pending> {
    let (sender, answer) = channel();
    let ticket = service.submit(
        prompt,
        sampling(service.model(), tokens),
        Caller { gate, answer: sender },
    )?;
    Ok(Pending { ticket, answer })
}

/// A request that holds the engine, until the gate is dropped.
fn hold(service: &Service, prompt: Prompt) -> (Pending, Receiver<()>) {
    let (sender, gate) = sync_channel(0);
    let pending = submit(service, prompt, 50, Some(sender)).unwrap();
    gate.recv().unwrap();
    (pending, gate)
}

fn serve(model: &Model, options: &Options, queue_limit: usize) -> Service {
    Service::start(load(model, options), queue_limit).unwrap()
}

/// Queues prompts all at once, and checks each answer against the one that it gets alone.
pub fn check_together(
    model: &Model,
    options: &Options,
    prompts: &[Prompt],
    tokens: usize,
) -> Vec<Answer> {
    let service = serve(model, options, prompts.len());
    let (first, gate) = hold(&service, Prompt::from_tokens(random_tokens(9)));
    let pending: Vec<_> = prompts
        .iter()
        .map(|prompt| submit(&service, prompt.clone(), tokens, None).unwrap())
        .collect();
    drop((first, gate));
    let answers: Vec<_> = pending.into_iter().map(Pending::wait).collect();
    let mut alone = load(model, options);
    for (prompt, answer) in prompts.iter().zip(&answers) {
        let expected = alone.generate(prompt, &sampling(model, tokens), go_on).unwrap();
        assert_eq!((fingerprint(answer), answer.tokens.len()), (fingerprint(&expected), tokens));
    }
    answers
}

pub fn a_batch_gives_each_request_the_answer_that_it_gets_alone(backend: Backend) {
    for model in [HYBRID, PLAIN, "glm4/hf"].map(open) {
        let mut options = options(backend);
        options.parallel = Some(10);
        let prompts: Vec<_> = (0..12)
            .map(|seed| Conversation::new(1, 100).ask(seed, seed as usize + 1).prompt(&model))
            .collect();
        let answers = check_together(&model, &options, &prompts, 6);
        // The system prompt was read once, although they came together.
        assert!(answers[1..].iter().all(|answer| answer.stats.cached_tokens >= 100));
    }
}

#[test]
fn answers_that_outgrow_the_memory_take_turns_and_stay_the_same() {
    let (model, mut options) = (open(PLAIN), long_options(Backend::Cpu));
    options.parallel = Some(3);
    // Room for two conversations while they are short, and for one when they are long.
    let one = model.plan(&options).unwrap();
    let recurrent_bytes =
        one.items().iter().find(|item| item.name == "recurrent state").unwrap().bytes;
    options.memory = Some(Size::Bytes(one.minimum_memory_bytes() + recurrent_bytes + 10_000));
    let prompts: Vec<_> =
        (0..3).map(|seed| Conversation::new(seed, 800).ask(seed, 9).prompt(&model)).collect();
    check_together(&model, &options, &prompts, 300);
}

#[test]
fn the_queue_is_bounded_and_a_cancelled_request_frees_its_place() {
    let service = serve(&open(HYBRID), &options(Backend::Cpu), 2);
    let request = |tokens| submit(&service, Prompt::from_tokens(random_tokens(tokens)), 3, None);
    let (running, gate) = hold(&service, Prompt::from_tokens(random_tokens(30)));
    let [first, second] = [10, 11].map(|tokens| request(tokens).unwrap());
    assert_eq!(request(12).err().unwrap().kind(), ErrorKind::Busy);
    assert_eq!(request(400).err().unwrap().kind(), ErrorKind::Context);
    assert_eq!((service.status().running, service.status().queued), (1, 2));
    drop(first.ticket);
    let third = request(12).unwrap();
    assert_eq!(first.answer.recv().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
    drop(gate);
    assert_eq!([running, second, third].map(|pending| pending.wait().tokens.len()), [50, 3, 3]);
    let status = service.status();
    assert_eq!((status.running, status.generated_tokens, status.prompt_tokens), (0, 56, 53));
    let recent = |part: fn(&spillway_engine::Work) -> u64| -> u64 {
        status.recent.seconds().iter().map(part).sum()
    };
    assert_eq!(recent(|work| work.generated_tokens), 56);
    assert_eq!(recent(|work| work.decode_tokens), 56 - 3);
    assert_eq!(recent(|work| work.started_tokens), 53);
}

#[test]
fn the_status_follows_each_request_from_the_queue_to_its_answer() {
    let service = serve(&open(HYBRID), &options(Backend::Cpu), 2);
    let (first, gate) = hold(&service, Prompt::from_tokens(random_tokens(40)));
    let second = submit(&service, Prompt::from_tokens(random_tokens(30)), 3, None).unwrap();
    let [reading, queued] = service.status().requests[..] else { panic!("there are two") };
    assert_eq!([reading.id, queued.id], [first.ticket.id(), second.ticket.id()]);
    assert_eq!([reading.state, queued.state], [RequestState::Reading, RequestState::Queued]);
    assert_eq!([reading.prompt_tokens, queued.prompt_tokens], [40, 30]);
    assert!((1..39).contains(&reading.read_tokens) && reading.seconds >= queued.seconds);
    assert!(reading.seconds_left.is_some() && queued.seconds_left.is_none());
    gate.iter().take(20).for_each(drop);
    let answering = service.status().requests[0];
    assert_eq!((answering.state, answering.read_tokens), (RequestState::Answering, 40));
    assert!(answering.generated_tokens > 0 && answering.seconds_left.is_none());
    drop(gate);
    let Pending { ticket: _kept, answer } = second;
    answer.recv().unwrap().unwrap();
    assert_eq!(service.status().requests, []);
}

#[test]
fn a_short_request_is_answered_in_the_middle_of_a_long_prompts_chunk() {
    for (model, parallel) in [(open(HYBRID), 1), (open(PLAIN), 1), (open(HYBRID), 2)] {
        let mut options = long_options(Backend::Cpu);
        options.parallel = Some(parallel);
        let service = serve(&model, &options, 2);
        let prompts = [1500, 1400, 100].map(|length| Prompt::from_tokens(random_tokens(length)));
        let (sender, gate) = sync_channel(0);
        let long = submit(&service, prompts[0].clone(), 5, Some(sender)).unwrap();
        while service.status().requests[0].read_tokens == 0 {
            std::thread::yield_now();
        }
        let other = submit(&service, prompts[1].clone(), 5, None).unwrap();
        let short = submit(&service, prompts[2].clone(), 5, None).unwrap();
        // The long prompt ends its first layer, and would hold the engine at its second.
        gate.recv().unwrap();
        let short = short.answer.recv_timeout(Duration::from_secs(60)).unwrap().unwrap();
        let progress = service.status().requests[0];
        assert!(progress.state == RequestState::Reading && progress.generated_tokens == 0);
        drop(gate);
        let mut alone = load(&model, &options);
        for (prompt, answer) in prompts.iter().zip([long.wait(), other.wait(), short]) {
            let expected = alone.generate(prompt, &sampling(&model, answer.tokens.len()), go_on);
            assert_eq!(fingerprint(&answer), fingerprint(&expected.unwrap()));
        }
        assert_eq!(service.status().prompt_tokens, 3000, "nothing was read twice");
    }
}

#[test]
fn dropping_a_ticket_stops_within_a_layer_or_a_token() {
    let service = serve(&open(HYBRID), &options(Backend::Cpu), 2);
    for (prompt_tokens, events) in [(30, 0), (31, 12)] {
        let (pending, gate) = hold(&service, Prompt::from_tokens(random_tokens(prompt_tokens)));
        gate.iter().take(events).for_each(drop);
        drop(pending.ticket);
        assert!(gate.iter().count() <= 1);
        let answer = pending.answer.recv().unwrap().unwrap();
        assert_eq!(
            (answer.finish_reason, answer.tokens.is_empty()),
            (FinishReason::Cancelled, events == 0)
        );
    }
}

#[test]
fn a_rewritten_history_is_read_while_idle() {
    for model in [HYBRID, PLAIN].map(open) {
        let (service, mut main) =
            (serve(&model, &long_options(Backend::Cpu), 2), Conversation::new(1, 100));
        submit(&service, main.ask(0, 20).prompt(&model), 8, None).unwrap().wait();
        main.0.push(Message::new(Role::Assistant, words(7, 500)));
        let before_bytes = service.status().conversation_bytes;
        service.prepare(model.history_prompt(&main.0, &ChatOptions::default()).unwrap());
        while service.status().conversation_bytes < before_bytes + 100_000 {
            std::thread::yield_now();
        }
        main.0.push(Message::new(Role::User, "And?"));
        let answer = submit(&service, main.prompt(&model), ANSWER_TOKENS, None).unwrap().wait();
        assert!(answer.stats.cached_tokens > 620, "{:?}", answer.stats);
        assert_eq!(
            fingerprint(&answer),
            fingerprint(&main.answer(&mut load(&model, &long_options(Backend::Cpu))))
        );
    }
}

#[test]
fn stopping_saves_the_end_of_each_answer_and_a_restart_warms_the_cache() {
    let (model, folder, mut options) =
        (open(HYBRID), tempfile::tempdir().unwrap(), options(Backend::Cpu));
    options.state = Some(StateOptions::new(folder.path()));
    let mut tokens = random_tokens(50);
    let service = serve(&model, &options, 2);
    tokens.extend(
        submit(&service, Prompt::from_tokens(tokens.clone()), 40, None).unwrap().wait().tokens,
    );
    assert!(service.status().state_bytes > 0 && service.status().state_written_today_bytes > 0);
    drop(service);
    let service = serve(&model, &options, 2);
    while service.status().cached_experts == 0 {
        std::thread::yield_now();
    }
    assert_eq!(
        submit(&service, Prompt::from_tokens(tokens), 1, None).unwrap().wait().stats.cached_tokens,
        89
    );
}
