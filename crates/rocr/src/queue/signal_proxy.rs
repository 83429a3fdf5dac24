//! Substitutes interrupt signals for the pooled signals of tracked packets that pass through an
//! earlier tool.
//!
//! A tracer completes a packet's signal from the host, possibly after the queue has been destroyed.
//! A substitute signal outlives the pool, and lets queue destruction wait for those completions.

use std::ffi::c_void;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use aqlhook::aql::{Condition, HsaQueue, Packet, Signal};
use aqlhook::backend::SignalCell;
use aqlhook::hsa::WriterFn;
use aqlhook::sync::ignore_poison;

use crate::api::entries::{INTERCEPT_REGISTER, SIGNAL_ASYNC_HANDLER};
use crate::process::ProcessContext;
use crate::signal::watcher::OwnedSignal;

/// How long `close` waits for the earlier tool to complete the next pending signal.
const COMPLETION_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct SignalProxy {
    state: Mutex<SignalProxyState>,
    signal_completed: Condvar,
}

#[derive(Default)]
struct SignalProxyState {
    pending_count: usize,
    /// If set, the pooled signals may have been freed.
    is_closed: bool,
}

struct ProxiedSignal {
    proxy: Arc<SignalProxy>,
    rocr_signal: Arc<OwnedSignal>,
    pooled_signal: Signal,
}

impl SignalProxy {
    /// Registers a proxy that runs before the existing handlers of `queue`.
    ///
    /// # Safety
    /// `queue` is a ROCr intercept queue, and receives no packet after the proxy is dropped.
    pub unsafe fn install(queue: *mut HsaQueue) -> Arc<Self> {
        let proxy = Arc::new(Self::default());
        // SAFETY: `queue` is an intercept queue, and `proxy` outlives its last packet.
        let _ = unsafe {
            INTERCEPT_REGISTER.next()(queue, Some(substitute_signals), Arc::as_ptr(&proxy) as _)
        };
        proxy
    }

    /// Waits for the pending signals. No pooled signal is accessed after this returns.
    pub fn close(&self) {
        let mut state = ignore_poison(self.state.lock());
        while state.pending_count > 0 {
            let wait_result;
            (state, wait_result) =
                ignore_poison(self.signal_completed.wait_timeout(state, COMPLETION_TIMEOUT));
            if wait_result.timed_out() {
                break;
            }
        }
        state.is_closed = true;
    }
}

unsafe extern "C-unwind" fn substitute_signals(
    packets: *const Packet,
    count: u64,
    _: u64,
    proxy: *mut c_void,
    write: WriterFn,
) {
    // SAFETY: ROCr passes `count` packets, whose signals are live, and the data from `install`.
    unsafe {
        let proxy = std::mem::ManuallyDrop::new(Arc::from_raw(proxy.cast::<SignalProxy>()));
        let mut packets = std::slice::from_raw_parts(packets, count as usize).to_vec();
        for packet in &mut packets {
            let is_pooled =
                |&signal: &Signal| ProcessContext::get().backend.is_pooled_signal(signal);
            let Some(pooled_signal) = packet.completion_signal().filter(is_pooled) else {
                continue;
            };
            let Ok(rocr_signal) = OwnedSignal::new() else { continue };
            let handle = rocr_signal.handle();
            SignalCell::from_handle(handle).value.store(1, Ordering::Relaxed);
            ignore_poison(proxy.state.lock()).pending_count += 1;
            let proxied = Box::into_raw(Box::new(ProxiedSignal {
                proxy: Arc::clone(&proxy),
                rocr_signal,
                pooled_signal,
            }));
            let _ = SIGNAL_ASYNC_HANDLER.next()(
                handle,
                Condition::LT,
                1,
                Some(forward_completion),
                proxied.cast(),
            );
            *packet = packet.with_completion_signal(handle);
        }
        // In one call, since ROCr's queue may reorder several.
        write(packets.as_ptr(), count);
    }
}

unsafe extern "C-unwind" fn forward_completion(_: i64, proxied: *mut c_void) -> bool {
    // SAFETY: `proxied` is the `Box` from `substitute_signals`, and this handler runs once.
    let ProxiedSignal { proxy, rocr_signal, pooled_signal } =
        *unsafe { Box::from_raw(proxied.cast::<ProxiedSignal>()) };
    let mut state = ignore_poison(proxy.state.lock());
    if !state.is_closed {
        // SAFETY: this function owns `rocr_signal`, and `pooled_signal` is live until `is_closed`.
        let (source, target) = unsafe {
            (SignalCell::from_handle(rocr_signal.handle()), SignalCell::from_handle(pooled_signal))
        };
        for (source, target) in
            [(&source.start_ticks, &target.start_ticks), (&source.end_ticks, &target.end_ticks)]
        {
            target.store(source.load(Ordering::Relaxed), Ordering::Relaxed);
        }
        target.value.fetch_sub(1, Ordering::Release);
    }
    state.pending_count -= 1;
    proxy.signal_completed.notify_all();
    false
}
