//! The journal, which puts the records of all rewriters and of the plugin into one total order.
//!
//! The journal is double-buffered: launching threads append to one buffer, and a worker thread
//! swaps the buffers and writes the full one.

use std::io::Write;
use std::sync::PoisonError;
#[cfg(not(aqlhook_loom))]
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

#[cfg(aqlhook_loom)]
use aqlhook::loom::sync::{Mutex, MutexGuard};
use aqlhook::{CodeObject, CodeSource, Host, Kernel};
use aqlhook_capture_format::format;
use rustc_hash::{FxHashMap, FxHashSet};

/// At this size a launching thread writes the buffer itself, so memory is bounded and no record is
/// dropped. Under loom every record reaches the threshold, so that the models cover that path.
const FLUSH_THRESHOLD_BYTES: usize = if cfg!(aqlhook_loom) { 1 } else { 16 << 20 };
/// The maximum delay until a worker writes a packet's record, and the polling period of
/// completions.
const FLUSH_PERIOD: Duration = Duration::from_millis(1);
/// The timer runs for this many ticks without a record, so that the next launch need not wake a
/// thread.
const MAX_IDLE_TICKS: u32 = 64;

pub(crate) struct Journal {
    buffer: Mutex<JournalBuffer>,
    /// Locked before `buffer` and for the whole write, so that buffers reach the file in order.
    back_buffer: Mutex<Vec<u8>>,
}

/// The unwritten records, and the objects that the capture has declared.
pub(crate) struct JournalBuffer {
    pub bytes: Vec<u8>,
    pub packet_count: u64,
    /// Set with the `End` record. A rewriter that is still running must not append after that.
    pub is_closed: bool,
    /// Set at the first write. Until then, a journal without packets stays in memory.
    pub has_written_file: bool,
    /// The number of ticks until the timer stops, unless a packet arrives; 0 while it is stopped.
    remaining_tick_count: u32,
    host: Host,
    declared_agent_count: usize,
    declared_kernel_ids: FxHashSet<u64>,
    /// The subset of `declared_kernel_ids` that belongs to each declared code object.
    kernel_ids_by_code_object: FxHashMap<u64, Vec<u64>>,
}

impl Journal {
    pub fn new(host: &Host) -> Self {
        // Untouched pages use no memory, and this capacity means that no launch reallocates.
        let allocate = || Vec::with_capacity(FLUSH_THRESHOLD_BYTES + format::MAX_RECORD_BYTES);
        let buffer = JournalBuffer {
            bytes: allocate(),
            packet_count: 0,
            is_closed: false,
            has_written_file: false,
            remaining_tick_count: 0,
            host: host.clone(),
            declared_agent_count: 0,
            declared_kernel_ids: FxHashSet::default(),
            kernel_ids_by_code_object: FxHashMap::default(),
        };
        Self { buffer: Mutex::new(buffer), back_buffer: Mutex::new(allocate()) }
    }

    #[inline]
    pub fn lock_buffer(&self) -> MutexGuard<'_, JournalBuffer> {
        lock(&self.buffer)
    }

    /// Writes all appended records, and returns the total packet count.
    pub fn write_records(&self) -> u64 {
        let (mut back_buffer, mut buffer) = (lock(&self.back_buffer), self.lock_buffer());
        buffer.has_written_file |= buffer.packet_count > 0 || buffer.is_full();
        let packet_count = buffer.packet_count;
        if buffer.has_written_file && !buffer.bytes.is_empty() {
            std::mem::swap(&mut *back_buffer, &mut buffer.bytes);
            let mut output = buffer.host.output();
            drop(buffer);
            // The framework reports a full disk itself.
            let _ = output.write_all(&back_buffer).and_then(|()| output.flush());
            back_buffer.clear();
        }
        packet_count
    }
}

impl JournalBuffer {
    #[inline]
    pub fn is_full(&self) -> bool {
        self.bytes.len() >= FLUSH_THRESHOLD_BYTES
    }

    /// Restarts the idle countdown, so that a tick writes the records about to be appended.
    #[inline]
    pub fn extend_flush_timer(&mut self) {
        if std::mem::replace(&mut self.remaining_tick_count, MAX_IDLE_TICKS) == 0 {
            self.host.tick_every(FLUSH_PERIOD);
        }
    }

    /// Stops the timer after [`MAX_IDLE_TICKS`] ticks without a packet.
    pub fn count_tick(&mut self) {
        self.remaining_tick_count = self.remaining_tick_count.saturating_sub(1);
        if self.remaining_tick_count == 0 {
            self.host.tick_every(Duration::ZERO);
        }
    }

    /// Appends a record for each GPU that has not been declared yet.
    pub fn declare_agents(&mut self) {
        for agent in self.host.agents().skip(self.declared_agent_count) {
            let record = format::Agent {
                index: agent.index(),
                node: agent.node(),
                name: agent.name().into(),
                product: agent.product().into(),
                compute_units: agent.compute_units(),
                wavefront_size: agent.wavefront_size(),
                max_workgroup_size: agent.max_workgroup_size(),
                max_group_segment_size: agent.max_group_segment_size(),
            };
            record.write(&mut self.bytes);
            self.declared_agent_count += 1;
        }
    }

    /// Idempotent, because the load event may arrive after the first launch from `code_object`.
    pub fn declare_code_object(&mut self, code_object: &CodeObject) {
        if self.kernel_ids_by_code_object.contains_key(&code_object.id()) {
            return;
        }
        self.declare_agents();
        // Captures are shared with others, so the directory is omitted for privacy.
        let file = match code_object.source() {
            Some(CodeSource::File { path, .. }) => path.file_name().unwrap_or_default(),
            _ => "".as_ref(),
        };
        let agent = self.host.agents().find(|agent| agent.handle() == code_object.agent());
        let range = code_object.load_range();
        let record = format::Load {
            id: code_object.id(),
            agent: agent.map(|agent| agent.index()),
            version: code_object.version(),
            file: file.to_string_lossy().into(),
            address: range.start,
            size: range.end - range.start,
        };
        record.write(&mut self.bytes);
        self.kernel_ids_by_code_object.insert(code_object.id(), Vec::new());
    }

    pub fn record_code_object_unload(&mut self, code_object: &CodeObject) {
        if let Some(kernel_ids) = self.kernel_ids_by_code_object.remove(&code_object.id()) {
            for id in &kernel_ids {
                self.declared_kernel_ids.remove(id);
            }
            format::Unload { id: code_object.id() }.write(&mut self.bytes);
        }
    }

    /// Declares `kernel` at its first launch. The file contains no other kernels, and no machine
    /// code.
    #[inline]
    pub fn declare_kernel(&mut self, kernel: &Kernel) {
        if kernel.is_named() && !self.declared_kernel_ids.contains(&kernel.id()) {
            self.declare_new_kernel(kernel);
        }
    }

    #[cold]
    fn declare_new_kernel(&mut self, kernel: &Kernel) {
        /// Limits the name, the target and the metadata, so that they always fit in one record.
        const MAX_FIELD_BYTES: usize = format::MAX_RECORD_BYTES / 4;
        let truncate = |text: &str| text[..text.floor_char_boundary(MAX_FIELD_BYTES)].to_owned();
        let (Some(code_object), Some(descriptor)) = (kernel.code_object(), kernel.descriptor())
        else {
            return;
        };
        self.declare_code_object(code_object);
        let metadata = Some(kernel.metadata_bytes()).filter(|bytes| bytes.len() <= MAX_FIELD_BYTES);
        let record = format::Kernel {
            id: kernel.id(),
            code_object: code_object.id(),
            target: truncate(code_object.target()),
            name: truncate(kernel.mangled_name()),
            descriptor: zerocopy::transmute!(*descriptor),
            metadata: metadata.unwrap_or_default().into(),
        };
        record.write(&mut self.bytes);
        self.declared_kernel_ids.insert(kernel.id());
        self.kernel_ids_by_code_object.entry(code_object.id()).or_default().push(kernel.id());
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
