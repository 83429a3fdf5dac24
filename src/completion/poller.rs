//! The executor's side of completions: finds completed packets, and provides their callbacks.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;

use super::application_signals::{ApplicationSignals, read_ticks};
use super::gate::GateState;
use super::record_pool::{PREFETCH_DISTANCE, RecordHandle, SignalMode};
use super::ticks::TickInterpolator;
use super::{
    CompletionExecutor, CompletionFunction, CompletionHook, CompletionTracker, PluginCallback,
};
use crate::abi::{RawBuffer, RawCompletion};
use crate::executor::Poller;
use crate::sync::DuplexEndpoint;
use crate::sync::atomic::Ordering;

/// No GPU runs this many packets of one queue at once, so none behind them has completed.
pub(super) const MAX_CONCURRENT_PACKETS: usize = 256;

pub struct CompletionPoller {
    /// In queue order.
    in_flight: VecDeque<RecordHandle>,
    /// Their callbacks are next, in this order.
    completed: VecDeque<RecordHandle>,
    /// Whether the deferred decrements of all of `completed` have been made.
    has_forwarded: bool,
    delivery: Option<CompletionDelivery>,
    /// The callbacks of `delivery` that have not started. They point into its record.
    pending_callbacks: VecDeque<NonNull<PluginCallback<CompletionFunction>>>,
    arrays: CompletionArrays,
    /// Completed packets that block the queue, or whose barrier may still read their signal.
    blocking_packets: Vec<BlockingPacket>,
    blocking_packet_count: i64,
    /// For the ticks of `completed`.
    interpolator: TickInterpolator,
    channel: DuplexEndpoint<RecordHandle>,
    tracker: Arc<CompletionTracker>,
}

// SAFETY: the pointers are into the tracker's pool and buffers, which any thread may use.
unsafe impl Send for CompletionPoller {}

/// The packet whose callbacks are running. This state stays in the poller, so that another thread
/// can run the remaining callbacks if one times out.
///
/// Callbacks have pointers into the record, so it is not accessed through `record` meanwhile.
struct CompletionDelivery {
    record: RecordHandle,
    completion: RawCompletion,
    blocks_queue: bool,
    is_deferred: bool,
    gates: Vec<Arc<GateState>>,
    /// A callback may still be using the record, which is therefore never accessed or recycled.
    has_timed_out: bool,
}

/// What the [`RawCompletion`] of a delivery points to, besides its record.
#[derive(Default)]
struct CompletionArrays {
    buffers: Vec<RawBuffer>,
    buffer_is_shared: Vec<bool>,
    /// A copy, because the queue resumes if a callback times out.
    kernargs: Vec<u8>,
}

struct BlockingPacket {
    record: RecordHandle,
    /// `None` once the queue has been released.
    gates: Option<Vec<Arc<GateState>>>,
    /// The value of the tracker's barrier counter once this packet's barrier has completed.
    counter_value: i64,
    /// Whether the host decrements the application's signal once the queue is unblocked.
    is_deferred: bool,
    has_timed_out: bool,
}

/// One callback. It runs without access to the poller, since it may never return.
pub struct PendingCallback {
    callback: NonNull<PluginCallback<CompletionFunction>>,
    completion: RawCompletion,
    gate: Option<Arc<GateState>>,
}

#[inline]
fn has_completed(record: &RecordHandle, signals: &ApplicationSignals) -> bool {
    let load_value = || record.signal().value.load(Ordering::Acquire);
    match load_value() {
        ..=0 => true,
        1 if record.signal_mode == SignalMode::InPlace => {
            signals.poll_signal(record.get_application_signal());
            load_value() <= 0
        }
        value => value == 1 && record.blocks_queue,
    }
}

#[inline]
fn recycle_record(channel: &mut DuplexEndpoint<RecordHandle>, mut record: RecordHandle) {
    record.clear();
    channel.send(record);
}

impl CompletionPoller {
    pub(super) fn new(
        tracker: Arc<CompletionTracker>,
        channel: DuplexEndpoint<RecordHandle>,
    ) -> Self {
        Self {
            in_flight: VecDeque::new(),
            completed: VecDeque::new(),
            has_forwarded: false,
            delivery: None,
            pending_callbacks: VecDeque::new(),
            arrays: CompletionArrays::default(),
            blocking_packets: Vec::new(),
            blocking_packet_count: 0,
            interpolator: TickInterpolator::default(),
            channel,
            tracker,
        }
    }
}

impl Poller for CompletionPoller {
    type Callback = PendingCallback;
    type KeepAlive = Arc<CompletionTracker>;

    fn clone_keep_alive(&self) -> Arc<CompletionTracker> {
        Arc::clone(&self.tracker)
    }

    fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
            && self.completed.is_empty()
            && self.delivery.is_none()
            && self.blocking_packets.is_empty()
            && !self.has_new_packets()
    }

    fn has_new_packets(&self) -> bool {
        self.channel.incoming_count() > 0
    }

    fn is_closed(&self) -> bool {
        self.tracker.is_closed.load(Ordering::Acquire)
    }

    fn collect_completed(&mut self) -> bool {
        let new_packet_count = self.channel.incoming_count();
        self.in_flight.extend((0..new_packet_count).map_while(|_| self.channel.receive()));

        // Two passes: once a packet is seen complete, so is each that it had to wait for.
        let (mut end, mut incomplete_count) = (0, 0);
        for (index, record) in self.in_flight.iter().enumerate() {
            match has_completed(record, &self.tracker.application_signals) {
                true => end = index + 1,
                false if incomplete_count == MAX_CONCURRENT_PACKETS => break,
                false => incomplete_count += 1,
            }
        }
        self.has_forwarded = false;
        let mut index = 0;
        for _ in 0..end {
            match has_completed(&self.in_flight[index], &self.tracker.application_signals) {
                true => self.completed.extend(self.in_flight.remove(index)),
                false => index += 1,
            }
        }
        let Some((first, last)) = self.completed.front().zip(self.completed.back()) else {
            return new_packet_count > 0;
        };
        let convert =
            |ticks: &mut [u64]| self.tracker.backend.convert_ticks(self.tracker.agent, ticks);
        self.interpolator = TickInterpolator::from_range(
            read_ticks(first.signal())[0],
            read_ticks(last.signal())[1],
            convert,
        );
        true
    }

    #[inline]
    fn begin_delivery(&mut self) -> bool {
        if self.delivery.is_some() {
            return true;
        }
        let Some(mut record) = self.completed.pop_front() else { return false };
        if let Some(upcoming) = self.completed.get(PREFETCH_DISTANCE) {
            upcoming.prefetch();
        }
        let convert =
            |ticks: &mut [u64]| self.tracker.backend.convert_ticks(self.tracker.agent, ticks);
        let [start, end] = match read_ticks(record.signal()) {
            // Hardware does not always write them.
            [start, end] if end == 0 || end < start => [self.tracker.backend.now(); 2],
            ticks => self.interpolator.convert_ticks(ticks, convert),
        };
        if record.is_counted {
            self.tracker.counted_completions.fetch_add(1, Ordering::Release);
        }
        let is_deferred = record.signal_mode == SignalMode::Deferred;
        if is_deferred && !std::mem::replace(&mut self.has_forwarded, true) {
            self.tracker.application_signals.forward_decrements();
        }
        self.tracker
            .application_signals
            .detach_pooled_signal(record.get_application_signal(), record.signal());
        let (packet_id, blocks_queue) = (record.packet_id, record.blocks_queue);
        let CompletionArrays { buffers, buffer_is_shared, kernargs } = &mut self.arrays;
        buffers.clear();
        buffer_is_shared.clear();
        kernargs.clear();
        if blocks_queue && let Some(launch) = record.packet.launch() {
            kernargs.resize(record.note.kernarg_size as usize, 0);
            if !kernargs.is_empty()
                && !self.tracker.backend.read_kernargs(launch.kernarg_address(), kernargs)
            {
                kernargs.clear();
            }
        }
        record.note.kernarg_size = kernargs.len() as u32;

        let (packet, note, hooks) = record.as_parts_mut();
        for hook in hooks {
            match hook {
                CompletionHook::Callback(callback) => {
                    self.pending_callbacks.push_back(callback.into())
                }
                CompletionHook::Buffer(Some(buffer)) => {
                    buffers.push(buffer.to_raw());
                    buffer_is_shared.push(buffer.is_shared());
                }
                CompletionHook::Buffer(None) => {}
            }
        }
        let completion = RawCompletion {
            size: size_of::<RawCompletion>(),
            packet,
            note,
            queue: Arc::as_ptr(&self.tracker.queue),
            packet_id,
            start,
            end,
            buffers: buffers.as_ptr(),
            buffer_count: buffers.len(),
            buffer_is_shared: buffer_is_shared.as_ptr(),
            kernargs: kernargs.as_ptr().cast(),
        };
        self.delivery = Some(CompletionDelivery {
            record,
            completion,
            blocks_queue,
            is_deferred,
            gates: Vec::new(),
            has_timed_out: false,
        });
        true
    }

    #[inline]
    fn take_next_callback(
        &mut self,
        executor: &Arc<CompletionExecutor>,
    ) -> Option<PendingCallback> {
        let (callback, delivery) = (self.pending_callbacks.pop_front()?, self.delivery.as_mut()?);
        // SAFETY: the delivery keeps its record, and no call has used this callback yet.
        let pending = unsafe { callback.as_ref() };
        let gate = matches!(pending.function(), CompletionFunction::Gate(_)).then(|| {
            Arc::clone(delivery.gates.push_mut(GateState::new(pending.plugin(), executor)))
        });
        Some(PendingCallback {
            callback,
            completion: RawCompletion { ..delivery.completion },
            gate,
        })
    }

    #[inline]
    fn end_delivery(&mut self) {
        let Some(CompletionDelivery {
            record,
            blocks_queue,
            is_deferred,
            gates,
            has_timed_out,
            ..
        }) = self.delivery.take()
        else {
            return;
        };
        if has_timed_out {
            // The callback that timed out still has pointers to these arrays.
            std::mem::forget(std::mem::take(&mut self.arrays));
        }
        if blocks_queue {
            // Each packet that blocks the queue starts after the barrier of the one before.
            self.blocking_packet_count += 1;
            let counter_value = -self.blocking_packet_count;
            self.blocking_packets.push(BlockingPacket {
                record,
                gates: Some(gates),
                counter_value,
                is_deferred,
                has_timed_out,
            });
        } else if !has_timed_out {
            recycle_record(&mut self.channel, record);
        }
    }

    fn mark_timed_out(&mut self) {
        if let Some(delivery) = &mut self.delivery {
            delivery.has_timed_out = true;
        }
    }

    fn unblock_queue(&mut self) {
        for BlockingPacket { record, gates, is_deferred, .. } in &mut self.blocking_packets {
            if gates.take_if(|gates| gates.iter().all(|gate| gate.is_open())).is_some() {
                record.signal().value.store(0, Ordering::Release);
                if *is_deferred {
                    self.tracker.application_signals.forward_decrements();
                }
            }
        }
        let counter = self.tracker.pool.get_barrier_counter();
        let is_barrier_complete = |blocking_packet: &mut BlockingPacket| {
            counter.value.load(Ordering::Acquire) <= blocking_packet.counter_value
        };
        for blocking_packet in self
            .blocking_packets
            .extract_if(.., is_barrier_complete)
            .filter(|blocking_packet| !blocking_packet.has_timed_out)
        {
            recycle_record(&mut self.channel, blocking_packet.record);
        }
    }

    fn discard_incomplete(&mut self) {
        // A shared ring lives on, and may yet run them.
        let may_still_run = !self.tracker.wake_up_signal.is_some()
            && (!self.is_idle() || self.tracker.has_recordless_packets());
        self.tracker.detach_recordless_signals();
        if may_still_run {
            self.tracker.pool.leak_signals();
            self.tracker.buffers.leak_chunks();
        } else {
            self.tracker.application_signals.discard_deferred(self.tracker.id);
        }
        for blocking_packet in self.blocking_packets.drain(..) {
            blocking_packet.record.signal().value.store(0, Ordering::Release);
        }
        for mut record in self.in_flight.drain(..) {
            self.tracker
                .application_signals
                .detach_pooled_signal(record.get_application_signal(), record.signal());
            // The poller's part of the count, so that the queue resumes once the packet has
            // completed.
            if record.blocks_queue {
                record.signal().value.fetch_sub(1, Ordering::Release);
            }
            record.clear();
        }
    }

    #[inline]
    unsafe fn run_callback(mut pending: PendingCallback) {
        // SAFETY: the tracker is alive and the delivery has not recycled the record, and only this
        // call has this callback. The plugin gave the function and its data together, for one call.
        unsafe {
            pending.callback.as_mut().call_with_state(|function, state, data| match function {
                CompletionFunction::OnComplete(function)
                | CompletionFunction::BeforeResume(function) => {
                    function(state, data, &pending.completion)
                }
                CompletionFunction::Gate(function) => function(
                    state,
                    data,
                    pending.gate.expect("`take_next_callback` created the gate").clone_into_raw(),
                ),
            });
        }
    }
}
