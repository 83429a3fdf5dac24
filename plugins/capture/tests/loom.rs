//! A loom model of the journal.
#![cfg(aqlhook_loom)]

use aqlhook::aql::KernelDispatch;
use aqlhook::sim::Gpu;
use aqlhook_capture::{Capture, Reader, Record};
use aqlhook_test_support::loom_models::*;

#[test]
fn records_reach_the_file_in_order_whoever_writes_them() {
    explore_schedules(2, || {
        let (gpu, file) = (Gpu::new(), tempfile::NamedTempFile::new().unwrap());
        gpu.load::<Capture>(&format!("times=off,out={}", file.path().display())).unwrap();
        // The event of the new queue has a worker write the journal.
        let queue = gpu.queue(4);
        let worker = spawn_worker(&gpu);
        queue.submit([1, 2, 3].map(KernelDispatch::new));
        worker.join().unwrap();
        gpu.advance(std::time::Duration::from_secs(1));

        let (mut reader, mut indices) = (Reader::new(file.reopen().unwrap()).unwrap(), Vec::new());
        while let Some(record) = reader.read().unwrap() {
            if let Record::Packet { submission, .. } = record {
                indices.push(submission.index);
            }
        }
        assert_eq!(indices, [0, 1, 2]);
    });
}
