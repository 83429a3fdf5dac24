//! The `capture` plugin.

use std::io::Write;
use std::sync::{Arc, Weak};

use aqlhook::{Event, Host, Info, Needs, Opt, Origin, Output, Plugin, Queue, Result, Rewriter};
use aqlhook_capture_format::format::{self, Completion, MAX_ARGUMENT_BYTES, Submission};

use crate::journal::Journal;

/// The `capture` plugin.
pub struct Capture {
    host: Host,
    journal: Arc<Journal>,
    /// Completions bypass the journal, so that callbacks do not compete with launches for its lock.
    output: Output,
    completion_record: Vec<u8>,
    /// A lower bound on the number of packet records written to `output`.
    written_packet_count: u64,
    is_timing_enabled: bool,
    next_queue_number: u32,
    /// Oldest first.
    open_queues: Vec<OpenQueue>,
}

struct OpenQueue {
    id: u64,
    /// The queue's number in the file.
    number: u32,
    /// Has no strong reference once the queue's rewriter has been dropped.
    rewriter_liveness: Weak<()>,
}

impl Plugin for Capture {
    const INFO: Info =
        Info::new("capture", "Records every packet, for `aqlhook dump` and `aqlhook replay`")
            .default_output("aqlhook.aqlcap")
            .needs(Needs::KERNELS)
            .needs(Needs::COMPLETION)
            .needs(Needs::ORIGIN)
            .options(
                &[Opt::flag("times", "record each kernel's start and end time").default("on")],
            );

    fn new(host: &Host) -> Result<Self> {
        let journal = Arc::new(Journal::new(host));
        let mut buffer = journal.lock_buffer();
        format::write_header(&mut buffer.bytes);
        let writer = concat!("aqlhook ", env!("CARGO_PKG_VERSION")).into();
        format::Start { time: host.now(), writer, run: host.run_id().into() }
            .write(&mut buffer.bytes);
        buffer.declare_agents();
        drop(buffer);
        Ok(Self {
            host: host.clone(),
            journal,
            output: host.output(),
            completion_record: Vec::new(),
            written_packet_count: 0,
            is_timing_enabled: host.option("times")?,
            next_queue_number: 0,
            open_queues: Vec::new(),
        })
    }

    fn rewriter(&mut self, queue: &Queue) -> Rewriter<Self> {
        let (journal, is_timing_enabled) = (Arc::clone(&self.journal), self.is_timing_enabled);
        let liveness = Arc::new(());
        let (queue, mut next_packet_number) =
            (self.declare_queue(queue, Arc::downgrade(&liveness)), 0);
        Rewriter::new(move |batch, out| {
            let _captured = &liveness;
            let (mut buffer, mut starts_batch) = (journal.lock_buffer(), Submission::STARTS_BATCH);
            buffer.extend_flush_timer();
            for input in batch {
                if buffer.is_full() {
                    drop(buffer);
                    journal.write_records();
                    buffer = journal.lock_buffer();
                    buffer.extend_flush_timer();
                }
                if buffer.is_closed {
                    return;
                }
                let dispatch = input.dispatch();
                let (kernel, arguments) = dispatch.map_or((0, &[][..]), |dispatch| {
                    buffer.declare_kernel(dispatch.kernel());
                    (dispatch.kernel().id(), dispatch.kernargs())
                });
                // A replay infers when the host set a signal from the completion of the wait.
                let has_dependencies = input.dependencies().next().is_some();
                let is_timed = has_dependencies || (is_timing_enabled && dispatch.is_some());
                let Origin { thread, time } = input.origin();
                let submission = Submission {
                    queue,
                    flags: std::mem::take(&mut starts_batch)
                        | if is_timed { Submission::IS_TIMED } else { 0 },
                    thread,
                    argument_size: 0,
                    index: input.index(),
                    time,
                    kernel,
                    packet: *input.packet(),
                };
                let arguments = arguments.get(..MAX_ARGUMENT_BYTES).unwrap_or(arguments);
                submission.write(arguments, &mut buffer.bytes);
                let packet = next_packet_number;
                next_packet_number += 1;
                buffer.packet_count += 1;
                if is_timed {
                    let packet_count = buffer.packet_count;
                    out.forward(input).on_complete(move |plugin: &mut Self, completed| {
                        let (start, end) = (completed.start(), completed.end());
                        let completion = Completion { queue, reserved: 0, packet, start, end };
                        plugin.write_completion(completion, packet_count);
                    });
                }
            }
        })
    }

    fn event(&mut self, event: Event<'_>) -> Result {
        let find_queue_index =
            |queue: &Queue| self.open_queues.iter().position(|open| open.id == queue.id());
        let mut buffer = self.journal.lock_buffer();
        match event {
            Event::CodeObjectLoaded(code) => buffer.declare_code_object(code),
            Event::CodeObjectUnloaded(code) => buffer.record_code_object_unload(code),
            Event::QueueDestroyed(queue) => {
                if let Some(index) = find_queue_index(queue) {
                    let queue = self.open_queues.remove(index).number;
                    format::QueueDestroyed { queue }.write(&mut buffer.bytes);
                }
            }
            // Runtime shutdown destroys the remaining queues without `QueueDestroyed` events.
            Event::RuntimeShutDown => {
                for queue in self
                    .open_queues
                    .extract_if(.., |open| open.rewriter_liveness.strong_count() == 0)
                {
                    format::QueueDestroyed { queue: queue.number }.write(&mut buffer.bytes);
                }
            }
            Event::QueueError { queue, status } => {
                if let Some(index) = find_queue_index(queue) {
                    let queue = self.open_queues[index].number;
                    format::QueueError { queue, status }.write(&mut buffer.bytes);
                }
            }
            Event::MemoryFault { agent, address, reasons } => {
                buffer.declare_agents();
                let agent = agent.index();
                format::MemoryFault { agent, address, reasons }.write(&mut buffer.bytes);
            }
            Event::GpuReset { agent, causes } => {
                buffer.declare_agents();
                format::GpuReset { agent: agent.index(), causes }.write(&mut buffer.bytes);
            }
            _ => {}
        }
        drop(buffer);
        // The process may abort next.
        self.flush();
        Ok(())
    }

    fn tick(&mut self) -> Result {
        self.journal.lock_buffer().count_tick();
        self.flush();
        Ok(())
    }

    fn finish(&mut self) -> Result {
        let mut buffer = self.journal.lock_buffer();
        buffer.is_closed = true;
        format::End { time: self.host.now() }.write(&mut buffer.bytes);
        drop(buffer);
        let packet_count = self.journal.write_records();
        if !self.journal.lock_buffer().has_written_file {
            return Ok(());
        }
        let Some(path) = self.host.output_path() else { return Ok(()) };
        let plural = if packet_count == 1 { "" } else { "s" };
        let line = format!("aqlhook: capture: wrote {packet_count} packet{plural} to {path:?}\n");
        self.host.write_stderr(&line);
        Ok(())
    }
}

impl Capture {
    /// Returns the queue's number in the file.
    fn declare_queue(&mut self, queue: &Queue, rewriter_liveness: Weak<()>) -> u32 {
        let (number, id, agent) = (self.next_queue_number, queue.id(), queue.agent().index());
        self.next_queue_number = number.wrapping_add(1);
        self.open_queues.push(OpenQueue { id, number, rewriter_liveness });
        let mut buffer = self.journal.lock_buffer();
        buffer.declare_agents();
        format::Queue { number, id, agent, slots: queue.slots() }.write(&mut buffer.bytes);
        number
    }

    /// `packet_count` is the journal's packet count just after the completed packet was appended.
    #[inline]
    fn write_completion(&mut self, completion: Completion, packet_count: u64) {
        // A packet's record precedes its completion's.
        if packet_count > self.written_packet_count {
            self.flush();
        }
        self.completion_record.clear();
        completion.write(&mut self.completion_record);
        // The framework flushes `output` after this batch of completions, and reports a full disk.
        let _ = self.output.write_all(&self.completion_record);
    }

    fn flush(&mut self) {
        self.written_packet_count = self.journal.write_records();
    }
}
