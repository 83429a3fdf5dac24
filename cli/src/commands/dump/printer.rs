//! Formats each record of a capture as one line.

use std::fmt::Write;

use aqlhook::Kernel;
use aqlhook::aql::{Kind, Packet};
use aqlhook::sim::{Gpu, code_object_of};
use aqlhook_capture_format::Record;
use aqlhook_capture_format::format::{self, Event, Submission};
use rustc_hash::FxHashMap;

use super::line_writer::{DumpFormat, LineBuffer, LineWriter, push_json_string};

pub struct RecordPrinter {
    lines: LineBuffer,
    /// The simulator demangles kernel names and parses metadata, as it does for plugins.
    gpu: Gpu,
    /// Maps a queue's number in the file to its id.
    queue_ids: FxHashMap<u32, u64>,
    /// Maps a kernel id to the kernel and its formatted name.
    kernels: FxHashMap<u64, (Kernel, String)>,
    kernel_ids_by_code_object: FxHashMap<u64, Vec<u64>>,
    value_buffer: String,
}

impl RecordPrinter {
    pub fn new(format: DumpFormat) -> Self {
        Self {
            lines: LineBuffer { text: String::new(), is_json: format == DumpFormat::Jsonl },
            gpu: Gpu::new(),
            queue_ids: FxHashMap::default(),
            kernels: FxHashMap::default(),
            kernel_ids_by_code_object: FxHashMap::default(),
            value_buffer: String::new(),
        }
    }

    /// Returns the formatted lines. The caller clears the buffer.
    pub fn output_mut(&mut self) -> &mut String {
        &mut self.lines.text
    }

    #[inline]
    pub fn print_record(&mut self, record: Record<'_>) {
        match record {
            Record::Packet { number, submission, arguments } => {
                self.print_packet(number, &submission, arguments);
            }
            Record::Completion(completion) => {
                (self.lines.begin_line("completion"))
                    .write_number("queue", self.queue_ids[&completion.queue])
                    .write_number("packet", completion.packet)
                    .write_number("start", completion.start)
                    .write_number("end", completion.end)
                    .write_number("duration", completion.end.saturating_sub(completion.start));
            }
            Record::Event(event) => self.print_event(*event),
            Record::Unknown { kind, size } => {
                self.lines
                    .begin_line("unknown")
                    .write_number("kind", kind)
                    .write_number("size", size as u64);
            }
        }
    }

    #[inline]
    fn print_packet(&mut self, number: u64, submission: &Submission, kernargs: &[u8]) {
        let (packet, is_json) = (&submission.packet, self.lines.is_json);
        let mut line = self.lines.begin_line("packet");
        line.write_number("queue", self.queue_ids[&submission.queue])
            .write_number("packet", number)
            .write_number("index", submission.index)
            .write_number("thread", submission.thread)
            .write_number("time", submission.time);
        if is_json {
            write_packet_fields(&mut line, packet);
            line.write_bytes("kernargs", kernargs);
        } else {
            line.write_preformatted(packet);
        }
        let Some((kernel, name)) = self.kernels.get(&submission.kernel) else { return };
        let text = line.write_key("arguments");
        text.push('[');
        for (index, value) in
            kernel.read_arguments(kernargs).filter(|argument| !argument.is_hidden()).enumerate()
        {
            text.push_str(if index == 0 { "" } else { "," });
            if is_json {
                self.value_buffer.clear();
                let _ = write!(self.value_buffer, "{value}");
                push_json_string(text, &self.value_buffer);
            } else {
                let _ = write!(text, "{value}");
            }
        }
        text.push(']');
        line.write_key("kernel").push_str(name);
    }

    #[cold]
    fn print_event(&mut self, event: Event) {
        let lines = &mut self.lines;
        match event {
            Event::Start(start) => {
                lines
                    .begin_line("start")
                    .write_number("time", start.time)
                    .write_string("run", &start.run)
                    .write_string("writer", &start.writer);
            }
            Event::End(end) => _ = lines.begin_line("end").write_number("time", end.time),
            Event::Agent(agent) => {
                (lines.begin_line("agent"))
                    .write_number("agent", agent.index)
                    .write_number("node", agent.node)
                    .write_string("name", &agent.name)
                    .write_string("product", &agent.product)
                    .write_number("compute_units", agent.compute_units)
                    .write_number("wavefront_size", agent.wavefront_size)
                    .write_number("max_workgroup_size", agent.max_workgroup_size)
                    .write_number("max_group_segment_size", agent.max_group_segment_size);
            }
            Event::Queue(queue) => {
                self.queue_ids.insert(queue.number, queue.id);
                (lines.begin_line("queue"))
                    .write_number("queue", queue.id)
                    .write_number("agent", queue.agent)
                    .write_number("slots", queue.slots);
            }
            Event::QueueDestroyed(event) => {
                lines
                    .begin_line("queue-destroyed")
                    .write_number("queue", self.queue_ids[&event.queue]);
                self.queue_ids.remove(&event.queue);
            }
            Event::Load(load) => {
                let mut line = lines.begin_line("load");
                line.write_number("code_object", load.id);
                if let Some(agent) = load.agent {
                    line.write_number("agent", agent);
                }
                line.write_number("version", load.version)
                    .write_hex("address", load.address)
                    .write_number("size", load.size)
                    .write_string("file", &load.file);
            }
            Event::Unload(unload) => {
                for id in self.kernel_ids_by_code_object.remove(&unload.id).unwrap_or_default() {
                    self.kernels.remove(&id);
                }
                lines.begin_line("unload").write_number("code_object", unload.id);
            }
            Event::Kernel(kernel) => self.print_kernel(kernel),
            Event::QueueError(error) => {
                (lines.begin_line("queue-error"))
                    .write_number("queue", self.queue_ids[&error.queue])
                    .write_hex("status", error.status.into());
            }
            Event::MemoryFault(fault) => {
                (lines.begin_line("memory-fault"))
                    .write_number("agent", fault.agent)
                    .write_hex("address", fault.address)
                    .write_hex("reasons", fault.reasons.into());
            }
            Event::GpuReset(reset) => {
                (lines.begin_line("gpu-reset"))
                    .write_number("agent", reset.agent)
                    .write_hex("causes", reset.causes.into());
            }
        }
    }

    fn print_kernel(&mut self, record: format::Kernel) {
        let (id, code_object, target) = (record.id, record.code_object, record.target.clone());
        let code = self.gpu.load_code_object(code_object_of(&target, 5, [&record.into_image()]));
        code.unload();
        let Some(kernel) = code.kernels().next() else { return };
        let mut name = String::new();
        match self.lines.is_json {
            true => push_json_string(&mut name, kernel.name()),
            false => name = kernel.to_string(),
        }
        (self.lines.begin_line("kernel"))
            .write_number("code_object", code_object)
            .write_string("target", &target)
            .write_number("kernarg_size", kernel.kernarg_size() as u64)
            .write_string("symbol", kernel.mangled_name())
            .write_key("kernel")
            .push_str(&name);
        self.kernel_ids_by_code_object.entry(code_object).or_default().push(id);
        self.kernels.insert(id, (kernel, name));
    }
}

/// Writes the contents of the packet's `Display` output as JSON fields.
#[inline]
fn write_packet_fields(line: &mut LineWriter<'_>, packet: &Packet) {
    line.write_key("type").push_str(match packet.kind() {
        Kind::KernelDispatch(_) => "\"dispatch\"",
        Kind::ExtendedDispatch(_) => "\"extended-dispatch\"",
        Kind::AgentDispatch(_) => "\"agent-dispatch\"",
        Kind::BarrierAnd(_) => "\"barrier-and\"",
        Kind::BarrierOr(_) => "\"barrier-or\"",
        Kind::BarrierValue(_) => "\"barrier-value\"",
        Kind::Pm4IndirectBuffer(_) => "\"pm4\"",
        _ => "\"unknown\"",
    });
    let header = packet.header();
    line.write_key("barrier").push_str(if header.barrier() { "true" } else { "false" });
    line.write_unescaped("acquire", header.acquire()).write_unescaped("release", header.release());
    if let Some(launch) = packet.launch() {
        line.write_extent("grid", launch.grid_size())
            .write_extent("workgroup", launch.workgroup_size())
            .write_number("lds", launch.group_segment_size())
            .write_number("scratch", launch.private_segment_size());
    }
    if packet.dependencies().next().is_some() {
        let signals = packet.dependencies().map(|signal| format!("\"{signal}\""));
        let _ = write!(line.write_key("waits"), "[{}]", Vec::from_iter(signals).join(","));
    }
    if let Some(signal) = packet.completion_signal().filter(|signal| signal.is_some()) {
        line.write_unescaped("signal", signal);
    }
    line.write_bytes("bytes", packet.bytes());
}
