//! Any bytes are read or refused as a trace. What is read can be summarised, and a merge keeps it.
#![no_main]

mod seeds;

use aqlhook_trace::{
    BusyTime, Call, Clock, Dispatch, Entry, Gpu, Mark, Process, Reader, Spill, Summary, Writer,
};

fn create_seed(processes: u32, dispatches: u32) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new(), Clock { boot: "b".into(), epoch: 99 }, 5);
    for id in 0..processes {
        writer.process(&Process { id, name: "train".into(), ..Process::default() }).unwrap();
        for number in 0..dispatches {
            let (kernel, time) = (number % 2, 1000 * u64::from(number));
            let dispatch = Dispatch {
                name: ["scale", "gemm<float>(float*)"][kernel as usize],
                name_key: kernel.into(),
                gpu: Gpu { index: number / 3, name: "gfx90a", node: 2 + number / 3 },
                queue: (number / 3).into(),
                packet_id: number.into(),
                thread: kernel,
                launched: time,
                start: time + 10,
                end: time + 1500,
                grid: [256 << kernel, 1, 1],
                workgroup: [64, 1, 1],
                lds_bytes: kernel,
                scratch_bytes: kernel,
                call: kernel.into(),
            };
            if number == 1 {
                let (name, start, end) = ("clEnqueueNDRangeKernel", time, time + 5);
                let call = Call { id: 1, name, thread: 1, start, end, command_queue: 1, error: 0 };
                writer.call(&call, || "main".into()).unwrap();
            }
            let mut mark = || writer.mark_dispatch(&dispatch, Mark::Pending, None, String::new);
            let flow_id = (number >= 4).then(|| mark().unwrap());
            if number != 5 {
                writer.complete_dispatch(&dispatch, flow_id, || "main".into()).unwrap();
            }
        }
    }
    writer.end(6).unwrap();
    writer.into_inner()
}

/// Returns each dispatch's name and the fields that do not depend on other dispatches.
fn read_and_merge(file: &[u8], merged: &mut Writer<Vec<u8>>) -> Vec<(String, [[u64; 3]; 4])> {
    let Ok(mut reader) = Reader::new(file) else { return Vec::new() };
    let (mut summary, mut busy, mut found) = (Summary::default(), BusyTime::default(), Vec::new());
    let mut spill = Spill::default();
    while let Ok(Some(entry)) = reader.next_entry() {
        match entry {
            Entry::Process(process) => {
                summary.forget_keys();
                merged.process(&process).unwrap();
            }
            Entry::Call(call, thread) => merged.call(&call, || thread.into()).unwrap(),
            Entry::Incomplete(record, thread) => {
                merged.mark_dispatch(&record, Mark::Incomplete, None, || thread.into()).unwrap();
            }
            Entry::Dispatch(record, thread) => {
                summary.add(&record);
                busy.add(record.start, record.end, &mut spill).unwrap();
                merged.dispatch(&record, || thread.into()).unwrap();
                let ids = [record.queue, record.packet_id, record.thread.into()];
                let times = [record.launched, record.start, record.end];
                found.push((record.name.to_owned(), [ids, times, record.grid, record.workgroup]));
            }
        }
    }
    for row in summary.rows() {
        assert_eq!(row.calls, found.iter().filter(|(name, _)| *name == row.name).count() as u64);
        assert!([row.min_ns, row.p50_ns, row.p90_ns, row.p99_ns, row.max_ns].is_sorted());
    }
    let (busy, span) = busy.busy_and_span(&spill).unwrap();
    assert!(busy <= span);
    found
}

libfuzzer_sys::fuzz_target!(init: seeds::write_seeds([create_seed(1, 1), create_seed(1, 6), create_seed(2, 2)]), |file: &[u8]| {
    let [mut merged, mut again] = [(); 2].map(|()| Writer::new(Vec::new(), Clock::default(), 0));
    let found = read_and_merge(file, &mut merged);
    assert_eq!(read_and_merge(&merged.into_inner(), &mut again), found);
});
