//! The events that `AQLHOOK_LOG=debug` prints, under real ROCr on the virtual GPU.

use aqlhook_test_support::requires;

use crate::support::{Cases, get_rocm_installations};

/// In the order of their first occurrence.
const EXPECTED_EVENTS: [&str; 8] = [
    "received ROCr's API table",
    "starting plugin",
    "created a shadow queue",
    "backlog entered",
    "backlog drained",
    "shutdown started",
    "plugin finished",
    "shutdown finished the plugins",
];

#[requires(rocm)]
#[test]
fn debug_level_reports_loading_queues_backlog_plugins_and_shutdown() {
    for rocm in get_rocm_installations() {
        let cases = Cases::new(&rocm, "backlog.cpp");
        let create_run = || cases.create_run("doorbell_with_full_ring").plugin("log:out=/dev/null");
        let debug_run = create_run().env("AQLHOOK_LOG", "debug").assert_success();
        let default_run = create_run().assert_success();
        let event_offsets = EXPECTED_EVENTS.map(|event| {
            assert!(!default_run.stderr.contains(event), "{event:?}: {default_run}");
            let offset = debug_run.stderr.find(&format!("aqlhook: {event}"));
            offset.unwrap_or_else(|| panic!("no event {event:?}: {debug_run}"))
        });
        assert!(event_offsets.is_sorted(), "{event_offsets:?}: {debug_run}");
    }
}

#[requires(rocm)]
#[test]
fn misspelt_log_level_hides_no_error() {
    let cases = Cases::new(&get_rocm_installations().remove(0), "backlog.cpp");
    let run = cases.create_run("doorbell_with_full_ring").plugin("log:out=/dev/full");
    let outcome = run.env("AQLHOOK_LOG", "debg").assert_success();
    assert!(outcome.stderr.contains("has stopped"), "{outcome}");
}
