//! The plugin behind the self-test of `aqlhook doctor`: adds a marker to each barrier, and checks
//! the barrier's packet id and timestamps.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aqlhook::host::Definition;
use aqlhook::{Agent, Host, Info, Needs, Plugin, Queue, Result, Rewriter};
use aqlhook_common::self_test::{
    BARRIER_COUNT, BUG_REPORT_HINT, CheckResult, LAST_BARRIER_DELAY, PACKETS_CHECK_NAME,
    PLUGIN_NAME, print_check_result,
};

/// The maximum difference between a converted GPU timestamp and the host's clock.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(5);

/// If this process is the self-test, prints the versions of the API tables and returns the plugin.
///
/// # Safety
/// `root` is ROCr's API table.
pub unsafe fn get_plugin_if_requested(root: *mut c_void) -> Option<Definition> {
    std::env::var_os("AQLHOOK_PLUGINS").filter(|list| list == PLUGIN_NAME)?;
    // SAFETY: each table starts with its version and size, and the root's size covers the pointer.
    let describe = |(name, offset): (&str, usize)| unsafe {
        let [_, root_size] = root.cast::<[u32; 2]>().as_ref()?;
        let table = match offset {
            0 => root,
            _ if offset < *root_size as usize => root.byte_add(offset).cast::<*mut c_void>().read(),
            _ => return None,
        };
        let [version, size, step] = table.cast::<[u32; 3]>().as_ref()?;
        Some(format!("{name} {version}.{step} ({size} bytes)"))
    };
    let tables = [("root", 0), ("core", 16), ("AMD", 24), ("tools", 48)];
    print_check_result(
        "API tables",
        Ok(tables.into_iter().filter_map(describe).collect::<Vec<_>>().join(", ")),
    );
    Some(Definition::of::<SelfTestPlugin>())
}

struct SelfTestPlugin {
    host: Host,
    /// Saved at the start, because `Host::agents` is empty after ROCr has shut down.
    gpus: Vec<&'static Agent>,
    /// Each marker's GPU and packet id.
    markers: Arc<Mutex<Vec<(u32, u64)>>>,
    barrier_timings: Vec<BarrierTiming>,
}

/// Times are on the host's clock.
#[derive(Clone, Copy)]
struct BarrierTiming {
    gpu_index: u32,
    packet_id: u64,
    doorbell_time: u64,
    start_time: u64,
    end_time: u64,
    callback_time: u64,
}

impl Plugin for SelfTestPlugin {
    const INFO: Info = Info::new(PLUGIN_NAME, "Part of `aqlhook doctor`")
        .needs(Needs::COMPLETION)
        .needs(Needs::ORIGIN);

    fn new(host: &Host) -> Result<Self> {
        Ok(Self {
            host: host.clone(),
            gpus: host.agents().collect(),
            markers: Arc::default(),
            barrier_timings: Vec::new(),
        })
    }

    fn rewriter(&mut self, queue: &Queue) -> Rewriter<Self> {
        let (markers, gpu_index) = (Arc::clone(&self.markers), queue.agent().index());
        Rewriter::new(move |batch, out| {
            for input in batch {
                let markers = Arc::clone(&markers);
                out.forward(input)
                    .marker(move |placed| {
                        markers.lock().unwrap().push((gpu_index, placed.packet_id()))
                    })
                    .on_complete(move |plugin: &mut Self, completion| {
                        plugin.barrier_timings.push(BarrierTiming {
                            gpu_index,
                            packet_id: completion.packet_id(),
                            doorbell_time: completion.origin().time,
                            start_time: completion.start(),
                            end_time: completion.end(),
                            callback_time: plugin.host.now(),
                        });
                    });
            }
        })
    }

    fn finish(&mut self) -> Result {
        for gpu in &self.gpus {
            self.print_gpu_result(gpu);
        }
        Ok(())
    }
}

impl SelfTestPlugin {
    fn print_gpu_result(&self, gpu: &Agent) {
        let (index, markers) = (gpu.index(), self.markers.lock().unwrap());
        let markers: Vec<_> = markers
            .iter()
            .filter(|(gpu_index, _)| *gpu_index == index)
            .map(|&(_, packet_id)| packet_id)
            .collect();
        let barriers: Vec<_> = self
            .barrier_timings
            .iter()
            .copied()
            .filter(|timing| timing.gpu_index == index)
            .collect();
        let name = format!("GPU {index} ({})", gpu.name());
        print_check_result(
            PACKETS_CHECK_NAME,
            match check_markers_and_timings(&markers, &barriers) {
                Ok(text) => Ok(format!("{name}: {text}")),
                Err(text) => Err(format!("{name}: {text}; {BUG_REPORT_HINT}")),
            },
        );
    }
}

fn check_markers_and_timings(markers: &[u64], barriers: &[BarrierTiming]) -> CheckResult {
    if (markers.len(), barriers.len()) != (BARRIER_COUNT, BARRIER_COUNT) {
        let (marked, timed) = (markers.len(), barriers.len());
        return Err(format!("of {BARRIER_COUNT} barriers, {marked} were marked and {timed} timed"));
    }
    let tolerance = CLOCK_TOLERANCE.as_nanos() as u64;
    for (&marker_id, timing) in markers.iter().zip(barriers) {
        let BarrierTiming { packet_id, doorbell_time, start_time, end_time, callback_time, .. } =
            *timing;
        if marker_id != packet_id {
            return Err(format!("the marker of packet {packet_id} received packet id {marker_id}"));
        }
        if ![
            doorbell_time.saturating_sub(tolerance),
            start_time,
            end_time,
            callback_time + tolerance,
        ]
        .is_sorted()
        {
            return Err(format!(
                "packet {packet_id} was submitted at {doorbell_time} ns and reported complete at {callback_time} ns, but its timestamps are {start_time} and {end_time}"
            ));
        }
    }
    let last = barriers[BARRIER_COUNT - 1];
    let wait_time = Duration::from_nanos(last.end_time.saturating_sub(last.doorbell_time));
    let text = format!(
        "a barrier that was blocked for {LAST_BARRIER_DELAY:?} ended after {wait_time:.1?}"
    );
    match wait_time + CLOCK_TOLERANCE >= LAST_BARRIER_DELAY {
        true => Ok(format!("{BARRIER_COUNT} barriers marked and timed; {text}")),
        false => Err(text),
    }
}
