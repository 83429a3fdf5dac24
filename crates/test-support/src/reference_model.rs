//! A reference model that computes the hardware queue's packets for random chains, batches,
//! failures and stalls.
//!
//! The model has no rings, batches or backlog: it passes one packet at a time through a list of
//! stages. Where the rules allow several outcomes, it uses the plugin's log of the packets that it
//! changed.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use aqlhook::aql::{Barrier, Packet, Signal};
use aqlhook::sim::{Gpu, Queue, QueueOptions, Switch, marker};
use aqlhook::{Completion, Dispatch, Emitter, Rewriter};

use crate::packets::{
    create_dispatch, create_signalling_dispatch, get_hardware_ids, get_received_tags,
    get_reported_ids, get_tag,
};

const MAX_STAGES: usize = 3;

/// What a stage does to the dispatches whose tag is a multiple of `every`.
#[derive(Clone, Copy, Debug)]
pub struct Behaviour {
    pub every: u64,
    /// Keeps the tags that different stages derive from one tag apart.
    pub salt: u32,
    pub before: u8,
    /// The number of packets that replace the dispatch; `None` forwards the original.
    pub replacements: Option<u8>,
    pub after: u8,
    pub marks: bool,
    /// A plugin flushes; a handler writes its packets one call each.
    pub splits: bool,
}

/// Actions that are available to plugins but not to handlers.
#[derive(Clone, Copy, Debug)]
pub struct Extras {
    pub awaits: Option<Await>,
    /// The kind of failure, and the index of the changed dispatch at which it occurs.
    pub fails: Option<(Failure, u8)>,
}

#[derive(Clone, Copy, Debug)]
pub enum Await {
    Completion,
    BeforeResume,
    Gate,
    /// A completion that reads a buffer.
    Buffer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    InRewriter,
    InvalidPacket,
    InMarker,
    InCallback,
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Submit { count: u8, marked: bool, signalled: bool, from_device: bool },
    Stall(bool),
    HoldReadIndex(bool),
    RunPackets(u8),
    RunWorkers,
    Settle,
    Register(Behaviour),
    Add(Behaviour, Extras),
    Enable { plugin: usize, enabled: bool },
    Remove { plugin: usize },
}

/// Returns the tags that `behaviour` emits before, instead of and after `tag`.
fn derive_tags(behaviour: Behaviour, tag: u64) -> Option<[Vec<u64>; 3]> {
    let derived = |role: u64, count: u8| {
        (0..count.into()).map(move |n: u64| {
            BuildHasherDefault::<DefaultHasher>::new().hash_one((behaviour.salt, tag, role, n))
                | 1 << 63
        })
    };
    let in_place = behaviour.replacements.map_or(vec![tag], |count| derived(2, count).collect());
    tag.is_multiple_of(behaviour.every).then(|| {
        [derived(1, behaviour.before).collect(), in_place, derived(3, behaviour.after).collect()]
    })
}

fn create_packets(tags: &[u64]) -> Vec<Packet> {
    tags.iter().copied().map(create_dispatch).collect()
}

/// A plugin's record of its edits and callbacks.
#[derive(Default)]
struct PluginLog {
    /// The tags whose edits were committed, by a flush or by returning.
    changed: Vec<u64>,
    has_failed: bool,
    /// Each tag that it put a marker before, with the id that was reported.
    placements: Vec<(u64, u64)>,
    /// Likewise for completions; a gate has no id.
    callbacks: Vec<(u64, Option<u64>)>,
}

#[derive(Clone, Default)]
struct SharedLog(Arc<Mutex<PluginLog>>);

impl SharedLog {
    fn lock_log(&self) -> MutexGuard<'_, PluginLog> {
        self.0.lock().unwrap()
    }

    fn commit_changes(&self, tags: &mut Vec<u64>) {
        let mut log = self.lock_log();
        if !log.has_failed {
            log.changed.append(tags);
        }
    }

    fn fail_if(&self, fails: bool) {
        if fails {
            self.lock_log().has_failed = true;
            // Not `panic!`, whose hook the fuzzer reports as a crash.
            std::panic::resume_unwind(Box::new(()));
        }
    }
}

struct Plugin {
    behaviour: Behaviour,
    extras: Extras,
    log: SharedLog,
    switch: Switch,
    /// Each switch change: the first application tag that it affects, and the new state.
    changes: Vec<(u64, bool)>,
    /// The application's tags that were in flight during a switch change.
    racing_tags: HashSet<u64>,
    is_removed: bool,
}

fn create_rewriter(behaviour: Behaviour, extras: Extras, log: SharedLog) -> Rewriter {
    let mut count = 0u64;
    let rewriter = Rewriter::new(move |batch, out| {
        let mut changed = Vec::new();
        for input in batch.dispatches() {
            let tag = input.kernel_object();
            let Some([before, in_place, after]) = derive_tags(behaviour, tag) else { continue };
            let failure =
                extras.fails.filter(|&(_, index)| count == u64::from(index)).map(|(kind, _)| kind);
            count += 1;
            changed.push(tag);
            after
                .iter()
                .fold(out.forward(input), |edit, &tag| edit.insert_after(create_dispatch(tag)));
            before
                .iter()
                .fold(out.forward(input), |edit, &tag| edit.insert_before(create_dispatch(tag)));
            if behaviour.replacements.is_some() {
                out.replace(input, &create_packets(&in_place));
            }
            if behaviour.marks {
                let log = log.clone();
                out.forward(input).marker(move |placement| {
                    log.lock_log().placements.push((tag, placement.packet_id()));
                    log.fail_if(failure == Some(Failure::InMarker));
                });
            }
            if let Some(kind) = extras.awaits {
                register_callback(
                    out,
                    input,
                    kind,
                    log.clone(),
                    failure == Some(Failure::InCallback),
                );
            }
            if failure == Some(Failure::InvalidPacket) {
                log.lock_log().has_failed = true;
                out.forward(input).insert_after(Packet::from_bytes([1; 64]));
            }
            log.fail_if(failure == Some(Failure::InRewriter));
            if behaviour.splits {
                log.commit_changes(&mut changed);
                out.flush();
            }
        }
        log.commit_changes(&mut changed);
    });
    rewriter.with_buffers(size_of::<u64>())
}

fn register_callback(out: &mut Emitter, input: Dispatch, kind: Await, log: SharedLog, fails: bool) {
    let tag = input.kernel_object();
    let record_callback = move |id| {
        log.lock_log().callbacks.push((tag, id));
        log.fail_if(fails);
    };
    let id = |done: &Completion| Some(done.packet_id());
    match kind {
        Await::Completion => {
            out.forward(input).on_complete(move |_, done| record_callback(id(done)))
        }
        Await::BeforeResume => {
            out.forward(input).before_resume(move |_, done| record_callback(id(done)))
        }
        Await::Gate => out.forward(input).gate(move |_, _gate| record_callback(None)),
        Await::Buffer => {
            let bytes = tag.to_le_bytes();
            let buffer = out.buffer(input, bytes.len(), |buffer| buffer.copy_from_slice(&bytes));
            out.forward(input).on_complete(move |_, done| {
                assert_eq!(done.buffer(buffer), bytes);
                record_callback(id(done));
            })
        }
    };
}

/// The queue under test, and the history of the steps applied to it.
struct QueueUnderTest {
    gpu: Gpu,
    queue: Queue,
    options: QueueOptions,
    /// Each with the first of the application's tags that it gets.
    handlers: Vec<(u64, Behaviour)>,
    plugins: Vec<Plugin>,
    /// The application's tags that may not have been through the chain yet. The next one ends them.
    unsettled: std::ops::Range<u64>,
    marked: Vec<u64>,
    /// Tags whose markers may have fired alone, as they do with no plugin, before one was added.
    marked_before_plugin: HashSet<u64>,
    signals: Vec<Signal>,
}

impl QueueUnderTest {
    fn apply_step(&mut self, step: Step) {
        let next_tag = self.unsettled.end;
        match step {
            Step::Submit { count, marked, signalled, from_device } => {
                (0..count).for_each(|_| self.submit(marked, signalled));
                if from_device { self.queue.ring_from_device() } else { self.queue.ring() }
            }
            Step::Stall(true) => self.queue.stall(),
            Step::Stall(false) => self.queue.resume(),
            Step::HoldReadIndex(is_held) => self.queue.hold_read_index(is_held),
            Step::RunPackets(count) => _ = self.queue.step(count.into()),
            Step::RunWorkers => _ = self.gpu.step(),
            Step::Settle => self.settle(),
            Step::Register(behaviour) if self.handlers.len() < MAX_STAGES => {
                self.settle();
                self.handlers.push((next_tag, behaviour));
                self.register(behaviour);
            }
            Step::Add(behaviour, extras) if self.plugins.len() < MAX_STAGES => {
                if self.plugins.iter().all(|plugin| plugin.is_removed) {
                    self.marked_before_plugin.extend(self.unsettled.clone());
                }
                let log = SharedLog::default();
                let switch = self.queue.add(create_rewriter(behaviour, extras, log.clone()));
                let (changes, racing_tags) =
                    (vec![(next_tag, true)], self.unsettled.clone().collect());
                let is_removed = false;
                self.plugins.push(Plugin {
                    behaviour,
                    extras,
                    log,
                    switch,
                    changes,
                    racing_tags,
                    is_removed,
                });
            }
            Step::Enable { plugin, enabled } => {
                let Some(plugin) = self.plugins.get_mut(plugin) else { return };
                plugin.switch.set_enabled(enabled);
                plugin.changes.push((next_tag, enabled && !plugin.is_removed));
                plugin.racing_tags.extend(self.unsettled.clone());
            }
            Step::Remove { plugin } => {
                let Some(plugin) = self.plugins.get_mut(plugin) else { return };
                plugin.switch.remove();
                plugin.is_removed = true;
                plugin.changes.push((next_tag, false));
                plugin.racing_tags.extend(self.unsettled.clone());
            }
            Step::Register(_) | Step::Add(..) => {}
        }
    }

    fn submit(&mut self, marked: bool, signalled: bool) {
        let tag = self.unsettled.end;
        if marked {
            self.publish(marker(tag));
            self.marked.push(tag);
        }
        let signal =
            if signalled { *self.signals.push_mut(self.gpu.signal(1)) } else { Signal::NONE };
        self.publish(create_signalling_dispatch(tag, signal));
        self.unsettled.end += 1;
    }

    fn publish(&mut self, packet: Packet) {
        if let Ok(slot) = self.queue.reserve() {
            return slot.publish(packet);
        }
        self.queue.ring();
        self.settle();
        self.queue.reserve().expect("rule 2: a running GPU frees a slot").publish(packet);
    }

    fn settle(&mut self) {
        self.queue.resume();
        self.queue.hold_read_index(false);
        self.gpu.run();
        self.unsettled.start = self.unsettled.end;
    }

    fn register(&self, behaviour: Behaviour) {
        self.queue.register(move |inputs, _, writer| {
            for input in inputs {
                let Some((tag, [before, in_place, after])) =
                    get_tag(input).and_then(|tag| Some((tag, derive_tags(behaviour, tag)?)))
                else {
                    writer.write(&[*input]);
                    continue;
                };
                let markers = Vec::from_iter(behaviour.marks.then(|| marker(tag)));
                let mut in_place = create_packets(&in_place);
                // A handler must preserve the application's completion signal itself.
                if let Some(signal) = input.completion_signal().filter(|signal| signal.is_some()) {
                    let last = in_place.pop().unwrap_or(Barrier::new().into());
                    in_place.push(last.with_completion_signal(signal));
                }
                let all =
                    [create_packets(&before), markers, in_place, create_packets(&after)].concat();
                all.chunks(if behaviour.splits { 1 } else { usize::MAX })
                    .for_each(|run| writer.write(run));
            }
        });
    }
}

/// Returns the tags that the hardware queue must receive.
fn compute_expected_tags(system: &QueueUnderTest) -> Vec<u64> {
    let apply_stage =
        |stage, tag| derive_tags(stage, tag).map_or(vec![tag], |parts| parts.concat());
    // Each with the application's tag that it comes from.
    let mut flow = Vec::from_iter((1..system.unsettled.end).map(|tag| (tag, tag)));
    let mut run_stage = |stage, acts: &mut dyn FnMut(u64, u64) -> bool| {
        flow = Vec::from_iter(flow.iter().flat_map(|&(source, tag)| {
            let acts = derive_tags(stage, tag).is_some() && acts(source, tag);
            if acts { apply_stage(stage, tag) } else { vec![tag] }
                .into_iter()
                .map(move |other_tag| (source, other_tag))
        }));
    };
    for &(first, handler) in system.handlers.iter().rev() {
        run_stage(handler, &mut |source, _| source >= first);
    }
    for plugin in &system.plugins {
        let log = plugin.log.lock_log();
        let mut changed = log.changed.iter().peekable();
        run_stage(plugin.behaviour, &mut |source, tag| {
            let has_acted = changed.next_if_eq(&&tag).is_some();
            let state = plugin.changes.iter().rfind(|&&(first, _)| first <= source);
            let is_disabled = log.has_failed && !has_acted && changed.peek().is_none();
            assert!(
                has_acted == state.is_some_and(|&(_, is_enabled)| is_enabled)
                    || is_disabled
                    || plugin.racing_tags.contains(&source),
                "rule 5: a switch holds for every later packet, and so for {source}"
            );
            has_acted
        });
        assert_eq!(changed.next(), None, "rule 1: a plugin sees each packet once, in order");
    }
    flow.into_iter().map(|(_, tag)| tag).collect()
}

/// Panics if the queue and the model disagree.
pub fn check(options: QueueOptions, steps: &[Step]) {
    let gpu = Gpu::new();
    let mut system = QueueUnderTest {
        queue: gpu.queue_with(options),
        gpu,
        options,
        handlers: Vec::new(),
        plugins: Vec::new(),
        unsettled: 1..1,
        marked: Vec::new(),
        marked_before_plugin: HashSet::new(),
        signals: Vec::new(),
    };
    steps.iter().for_each(|&step| system.apply_step(step));
    system.settle();
    system.gpu.advance(Duration::from_secs(1));
    system.gpu.advance(Duration::from_secs(1));

    assert_eq!(
        get_received_tags(&system.queue),
        compute_expected_tags(&system),
        "rules 1, 2 and 11"
    );
    let values = Vec::from_iter(system.signals.iter().map(|&signal| system.gpu.value(signal)));
    assert!(values.iter().all(|&value| value == 0), "rule 11: each signal completes once");
    let hardware_ids = HashMap::from_iter(get_hardware_ids(&system.queue));
    check_markers(&system, &hardware_ids);
    system.plugins.iter().for_each(|plugin| check_callbacks(plugin, &hardware_ids));

    let logs = Vec::from_iter(system.plugins.iter().map(|owner| Arc::downgrade(&owner.log.0)));
    drop(system);
    assert!(logs.iter().all(|owner| owner.strong_count() == 0), "every closure is dropped");
}

/// A later stage may have replaced the packet, and then its tag is gone.
fn matches_hardware_id(hardware_ids: &HashMap<u64, u64>, (tag, id): (u64, u64)) -> bool {
    hardware_ids.get(&tag).is_none_or(|&hardware_ids| hardware_ids == id)
}

fn check_callbacks(plugin: &Plugin, hardware_ids: &HashMap<u64, u64>) {
    let log = plugin.log.lock_log();
    let failure = plugin.switch.failure();
    assert_eq!(failure.is_some(), log.has_failed, "rule 11: {failure:?}");
    let completions = log.callbacks.iter().filter_map(|&(tag, id)| Some((tag, id?)));
    let mut ids = log.placements.iter().copied().chain(completions);
    assert!(
        ids.all(|reported| matches_hardware_id(hardware_ids, reported)),
        "rule 3, for a plugin's markers and completions"
    );

    let marked = Vec::from_iter(log.placements.iter().map(|&(tag, _)| tag));
    let mut called = Vec::from_iter(log.callbacks.iter().map(|&(tag, _)| tag));
    called.sort_by_key(|tag| log.changed.iter().position(|other_tag| other_tag == tag));
    let has_ended = log.has_failed || plugin.is_removed;
    if plugin.behaviour.marks {
        assert!(log.changed.starts_with(&marked), "rule 3: markers fire once, in order");
        assert!(has_ended || marked == log.changed, "rule 3: every marker fires");
    }
    if plugin.extras.awaits.is_some() {
        let mut changed = log.changed.iter();
        assert!(
            called.iter().all(|tag| changed.any(|other_tag| other_tag == tag)),
            "no callback runs twice"
        );
        assert!(has_ended || called == log.changed, "every callback runs");
    }
}

fn check_markers(system: &QueueUnderTest, hardware_ids: &HashMap<u64, u64>) {
    let reported = get_reported_ids(&system.queue);
    let handlers = || system.handlers.iter().map(|(_, handler)| handler);
    if !handlers().any(|handler| handler.marks) {
        assert!(
            reported.iter().map(|(tag, _)| tag).eq(&system.marked),
            "rule 3: each marker fires once, in order"
        );
    }
    // C handlers may separate a marker from its packet, and so may other writers of a shared ring.
    if handlers().all(|handler| handler.before == 0) && !system.options.shared {
        let mut bound =
            reported.iter().filter(|(tag, _)| !system.marked_before_plugin.contains(tag));
        assert!(
            bound.all(|&reported| matches_hardware_id(hardware_ids, reported)),
            "rules 3 and 4"
        );
    }
}
