//! OpenCL programs, on a mock of AMD's runtime (`opencl_host.cpp`) over PoCL.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::process::Command;

use aqlhook_rocr::opencl::interface::{DISPATCH_TABLE_BYTES, VdiAgent, VdiAgentCallbacks};
use aqlhook_test_support::c_plugins::Library;
use aqlhook_test_support::headers;
use aqlhook_test_support::requires;
use aqlhook_trace::{Entry, Reader};

use crate::support::{AQLHOOK, Outcome, Rocm, Run, get_rocm_installations, lock_cpu};

const CALLS: &str = "AQLHOOK_NEEDS_OPENCL_CALLS";
const OBJECTS: &str = "AQLHOOK_NEEDS_OPENCL_OBJECTS";
const EVENTS: &str = "AQLHOOK_NEEDS_OPENCL_EVENTS";

/// `variables` are set after the launcher has set its own.
fn create_run_with_variables(rocm: &Rocm, case: &str, variables: &[String]) -> Run {
    Run::new(AQLHOOK, "env")
        .arguments(variables)
        .arguments([rocm.build_program("opencl.cpp")])
        .arguments([case])
        .env("TEST_OPENCL", rocm.build_library("opencl_host.cpp"))
        .env("POCL_CACHE_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("pocl"))
        .env("CL_AGENT", "")
}

fn create_run(rocm: &Rocm, case: &str) -> Run {
    create_run_with_variables(rocm, case, &[])
}

fn build_c_plugin(needs: &[&str]) -> Library {
    Library::build(
        "cli/tests/fixtures/plugins/opencl_plugin.c",
        &[&format!("-DNEEDS={}", needs.join("|"))],
    )
}

fn get_rust_plugin() -> PathBuf {
    aqlhook_test_support::artifacts::get_example_library("opencl_fixture")
}

/// The output of the program, the mock runtime, other agents and the plugin.
struct EventLog {
    text: String,
    outcome: Outcome,
}

/// A word, and then `key=value`s.
struct LogLine<'a>(HashMap<&'a str, &'a str>);

impl<'a> LogLine<'a> {
    fn get_text(&self, key: &str) -> &'a str {
        self.0.get(key).unwrap_or(&"")
    }

    fn get_number(&self, key: &str) -> i64 {
        self.get_text(key).parse().unwrap()
    }
}

impl EventLog {
    fn record(plugin: &Path, run: Run) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let out = directory.path().join("events");
        let outcome =
            run.plugin(&format!("'{}':out='{}'", plugin.display(), out.display())).assert_success();
        Self { text: fs::read_to_string(out).unwrap() + &outcome.stdout, outcome }
    }

    fn parse_lines(&self, prefix: &str) -> Vec<LogLine<'_>> {
        let lines = self.text.lines().filter(|line| line.starts_with(prefix));
        lines
            .map(|line| {
                LogLine(line.split(' ').filter_map(|field| field.split_once('=')).collect())
            })
            .collect()
    }

    /// Returns each line that starts with one of `prefixes`, reduced to its first word and the
    /// values of `keys`.
    fn summarize(&self, prefixes: &[&str], keys: &[&str]) -> Vec<String> {
        let lines =
            self.text.lines().filter(|line| prefixes.iter().any(|prefix| line.starts_with(prefix)));
        let select_field = |word: &'_ str| match word.split_once('=') {
            Some((key, value)) => keys.contains(&key).then(|| value.to_owned()),
            None => Some(word.to_owned()),
        };
        lines
            .map(|line| line.split(' ').filter_map(select_field).collect::<Vec<_>>().join(" "))
            .collect()
    }

    fn get_host_summary(&self) -> String {
        self.summarize(&["host"], &["capabilities", "profiled", "detoured"]).concat()
    }

    fn get_warnings(&self) -> Vec<&str> {
        self.outcome
            .stderr
            .lines()
            .filter(|line| line.starts_with("aqlhook") && !line.contains("virtual GPU"))
            .collect()
    }

    /// Asserts that each of `count` launches has one dispatch, correlated with the launch's own
    /// call.
    #[track_caller]
    fn assert_correlated(&self, count: usize) {
        let (launches, dispatches) = (self.parse_lines("launch"), self.parse_lines("dispatch"));
        assert_eq!((launches.len(), dispatches.len()), (count, count));
        let by_grid: HashMap<_, _> =
            dispatches.iter().map(|dispatch| (dispatch.get_text("grid"), dispatch)).collect();
        let created = self.parse_lines("created");
        let handles: HashMap<_, _> = created
            .iter()
            .map(|object| (object.get_text("id"), object.get_text("handle")))
            .collect();
        let mut returned = self.parse_lines("returned");
        returned.retain(|call| call.get_text("name") == "clEnqueueNDRangeKernel");
        for thread in
            launches.iter().map(|launch| launch.get_text("thread")).collect::<HashSet<_>>()
        {
            let mut calls = returned.iter().filter(|call| call.get_text("thread") == thread);
            for launch in launches.iter().filter(|launch| launch.get_text("thread") == thread) {
                let (dispatch, call) = (by_grid[launch.get_text("grid")], calls.next().unwrap());
                for key in ["call", "name", "thread", "start", "queue", "kernel"] {
                    assert_eq!(
                        dispatch.get_text(key),
                        call.get_text(key),
                        "{key} of grid {}",
                        launch.get_text("grid")
                    );
                }
                for key in ["queue", "kernel"] {
                    assert_eq!(handles[dispatch.get_text(key)], launch.get_text(key));
                }
            }
        }
        assert_eq!(self.get_warnings(), [""; 0]);
    }
}

#[requires(rocm, pocl, opencl_headers)]
#[test]
fn dispatches_of_two_threads_are_correlated_in_both_submission_modes() {
    for rocm in get_rocm_installations() {
        let c_plugin = build_c_plugin(&[CALLS, OBJECTS]);
        for (plugin, direct) in [&c_plugin.path, &get_rust_plugin()]
            .into_iter()
            .flat_map(|plugin| [(plugin, "0"), (plugin, "1")])
        {
            let log =
                EventLog::record(plugin, create_run(&rocm, "threads").env("HOST_DIRECT", direct));
            log.assert_correlated(1000);
            assert_eq!(log.parse_lines("sum")[0].get_number("value"), 7000);
        }
    }
}

#[requires(rocm, pocl, opencl_headers)]
#[test]
fn edge_case_commands_are_correlated_with_correct_call_or_none() {
    for (rocm, direct) in
        get_rocm_installations().iter().flat_map(|rocm| [(rocm, "0"), (rocm, "1")])
    {
        let log = EventLog::record(
            &build_c_plugin(&[CALLS]).path,
            create_run(rocm, "edge_cases").env("HOST_DIRECT", direct),
        );
        // Calls 1 to 9 are setup. Call 11 returned an error, and call 14 waited for a failed event.
        let expected = [
            "dispatch 10 10 clEnqueueNDRangeKernel",
            "dispatch 13 15 clEnqueueNDRangeKernel",
            "dispatch 14 0",
            "dispatch 1 16 clEnqueueTask",
            "dispatch 5000 17 clEnqueueFillBuffer",
            "dispatch 5001 17 clEnqueueFillBuffer",
            "dispatch 15 18 clEnqueueNDRangeKernel",
        ];
        assert_eq!(log.summarize(&["dispatch"], &["grid", "call", "name"]), expected);
        let get_id_presence =
            |line: &LogLine| [line.get_text("queue"), line.get_text("kernel")].map(|id| id != "0");
        let dispatches = log.parse_lines("dispatch");
        assert_eq!(
            [get_id_presence(&dispatches[3]), get_id_presence(&dispatches[4])],
            [[true, true], [true, false]]
        );
        assert_eq!(log.summarize(&["returned call=11 "], &["status"]), ["returned -53"]);
        assert!(log.parse_lines("created").is_empty() && log.parse_lines("changed").is_empty());
    }
}

#[requires(rocm, pocl, opencl_headers)]
#[test]
fn c_and_rust_plugins_receive_events_for_every_object_kind() {
    let rocm = get_rocm_installations().remove(0);
    for plugin in [&build_c_plugin(&[CALLS, OBJECTS, EVENTS]).path, &get_rust_plugin()] {
        let log = EventLog::record(plugin, create_run(&rocm, "objects"));
        let prefixes = ["created", "built", "argument kind=Kernel id=8 ", "changed", "freed"];
        let keys = ["kind", "id", "bytes", "program", "name", "status", "index", "type"];
        let expected = "\
            created Context 1; created CommandQueue 2; created CommandQueue 3; created CommandQueue 4; \
            created Program 5; built Program 5 0; created Memory 6 256; created Kernel 7 5 add; \
            created Kernel 8 5 add; argument Kernel 8 0 8; argument Kernel 8 1 32; argument Kernel 8 2 4; \
            created Sampler 9; created Kernel 10 5 add; created Kernel 11 5 idle; freed Sampler 9; \
            freed Kernel 10; freed Kernel 11; created Event 12 0x11f0 clEnqueueNDRangeKernel; \
            changed Event 12 3; changed Event 12 2; changed Event 12 1; changed Event 12 0; freed Event 12; \
            freed Kernel 7; freed Kernel 8; freed Memory 6; freed Program 5; freed CommandQueue 2; \
            freed CommandQueue 3; freed CommandQueue 4; freed Context 1";
        assert_eq!(log.summarize(&prefixes, &keys).join("; "), expected);
        assert_eq!(log.summarize(&["argument"], &["first"])[4..], ["argument -1", "argument 7"]);
        let calls = log.parse_lines("returned");
        let failed: Vec<_> = calls.iter().filter(|call| call.get_number("status") != 0).collect();
        assert!(
            matches!(failed[..], [call] if (call.get_text("name"), call.get_number("status")) == ("clCreateKernel", -46))
        );
        // On the host's clock, and not in nanoseconds since 1970.
        let queued = log.parse_lines("changed")[0].get_number("time");
        assert!(queued.abs_diff(calls[0].get_number("start")) < 1_000_000_000_000);
    }
}

#[requires(rocm, pocl, opencl_headers)]
#[test]
fn commands_are_profiled_only_while_plugin_requires_it() {
    let rocm = get_rocm_installations().remove(0);
    // The summary has the runtime's final capabilities, its count of profiled commands, and whether
    // its table has detours.
    for (needs, direct, host) in [
        ("0", "0", "host 0 0 0"),
        (OBJECTS, "0", "host 3 0 1"),
        (CALLS, "0", "host 6 7 1"),
        (CALLS, "1", "host 2 1 1"),
        (EVENTS, "1", "host 4 7 1"),
        (&format!("{CALLS}|{EVENTS}"), "1", "host 6 7 1"),
    ] {
        let log = EventLog::record(
            &build_c_plugin(&[needs]).path,
            create_run(&rocm, "edge_cases").env("HOST_DIRECT", direct),
        );
        assert_eq!(
            (log.get_host_summary().as_str(), log.parse_lines("dispatch").len()),
            (host, 7),
            "{needs}"
        );
        assert_eq!(log.parse_lines("returned").is_empty(), !needs.contains(CALLS));
    }
    let without_plugins = create_run(&rocm, "edge_cases").assert_success();
    assert!(without_plugins.stdout.contains("host capabilities=0 profiled=0 detoured=0"));
}

#[requires(rocm, pocl, opencl_headers)]
#[test]
fn profiling_info_is_available_only_on_queues_that_enable_it() {
    let rocm = get_rocm_installations().remove(0);
    let events_plugin = build_c_plugin(&[EVENTS]);
    for is_direct in ["0", "1"] {
        let create_run = || create_run(&rocm, "profiling_info").env("HOST_DIRECT", is_direct);
        create_run().assert_success();
        create_run().plugin(&events_plugin.with("")).assert_success();
        for is_paused in ["0", "1"] {
            create_run()
                .plugin("trace:out=/dev/null")
                .env("AQLHOOK_PAUSED", is_paused)
                .assert_success();
        }
    }
}

#[requires(rocm, pocl, opencl_headers)]
#[test]
fn other_agents_receive_only_application_calls() {
    let rocm = get_rocm_installations().remove(0);
    let directory = tempfile::tempdir().unwrap();
    let [below, above] = ["below", "above"].map(|name| {
        let copy = directory.path().join(name);
        fs::copy(rocm.build_library("opencl_agent.cpp"), &copy).unwrap();
        copy.display().to_string()
    });
    let tool_library = Command::new(AQLHOOK).arg("lib-path").output().unwrap().stdout;
    let tool_library = String::from_utf8(tool_library).unwrap().trim_end().to_owned();
    let create_run_with_agents =
        |list: String| create_run_with_variables(&rocm, "threads", &[format!("CL_AGENT={list}")]);
    for run in [
        create_run_with_agents(format!("{below},{tool_library},{above}")),
        // Twice, and by the name that the launcher uses for a path with a comma.
        create_run_with_agents(format!("{below},libaqlhook.so,{above},libaqlhook.so")),
        create_run(&rocm, "threads").env("CL_AGENT", format!("{below}, {above},missing.so")),
    ] {
        let log = EventLog::record(&get_rust_plugin(), run);
        log.assert_correlated(1000);
        let mut counts =
            log.summarize(&["agent"], &["name", "launches", "buffers", "releases", "queries"]);
        counts.sort();
        assert_eq!(counts, ["agent above 1000 1 2 0", "agent below 1000 1 2 0"]);
        assert_eq!(log.summarize(&["created kind=Kernel"], &["name"]), ["created add"; 2]);
    }
}

#[requires(rocm, pocl, opencl_headers)]
#[test]
fn copied_packets_stay_correlated_unless_handler_takes_batches() {
    let rocm = get_rocm_installations().remove(0);
    let with_tool =
        || create_run(&rocm, "threads").env("HSA_TOOLS_LIB", rocm.build_library("opencl_tool.cpp"));
    for run in [with_tool(), create_run(&rocm, "threads").env("AQLHOOK_C_BATCHES", "1")] {
        EventLog::record(&get_rust_plugin(), run).assert_correlated(1000);
    }
    let log = EventLog::record(&get_rust_plugin(), with_tool().env("AQLHOOK_C_BATCHES", "1"));
    assert_eq!(log.summarize(&["dispatch"], &["call"]), ["dispatch 0"; 1000]);
}

#[requires(rocm, pocl, opencl_headers)]
#[test]
fn unknown_version_or_rejected_capability_warns_once_and_packets_run() {
    let rocm = get_rocm_installations().remove(0);
    for (variable, value, warning, correlated_count) in [
        ("HOST_VERSION", "200", "has version 200, and this aqlhook supports 100", 0),
        ("HOST_LACKS", "5", "refuses to report its contexts and its events;", 0),
        ("HOST_REFUSES", "4", "refuses to report its events;", 0),
        ("HOST_REFUSES", "2", "refuses to report its command queues;", 1000),
    ] {
        let log =
            EventLog::record(&get_rust_plugin(), create_run(&rocm, "threads").env(variable, value));
        assert!(
            matches!(log.get_warnings()[..], [line] if line.contains(warning)),
            "{}",
            log.outcome.stderr
        );
        let dispatches = log.parse_lines("dispatch");
        let with_calls =
            dispatches.iter().filter(|dispatch| dispatch.get_number("call") != 0).count();
        assert_eq!((dispatches.len(), with_calls), (1000, correlated_count));
        assert_eq!(log.parse_lines("sum")[0].get_number("value"), 7000);
        assert_eq!(log.get_host_summary().ends_with(" 0"), variable == "HOST_VERSION");
    }
}

#[requires(rocm, pocl, opencl_headers)]
#[test]
fn no_call_is_lost_under_backpressure_or_at_exit() {
    let rocm = get_rocm_installations().remove(0);
    for (name, calls) in [("many_calls", 100_009), ("underscore_exit_after_call", 10)] {
        let log = EventLog::record(&build_c_plugin(&[CALLS]).path, create_run(&rocm, name));
        assert!(
            log.parse_lines("returned").iter().map(|call| call.get_number("call")).eq(1..=calls)
        );
    }
}

#[requires(rocm, pocl, opencl_headers)]
#[test]
fn slow_plugin_with_pending_calls_does_not_time_out() {
    let _cpu_lock = lock_cpu();
    let rocm = get_rocm_installations().remove(0);
    let run =
        create_run(&rocm, "threads").env("SLOW_EVENT_CALLBACK", "1").env("AQLHOOK_PATIENCE", "1s");
    let log = EventLog::record(&build_c_plugin(&[CALLS]).path, run);
    assert_eq!(log.get_warnings(), [""; 0]);
    assert_eq!(log.parse_lines("dispatch").len(), 1000);
}

#[test]
fn check_reports_that_it_skips_opencl() {
    for (plugin, has_notice) in [("trace", true), ("log", false)] {
        let output = Command::new(AQLHOOK).args(["check", "--seed=1", plugin]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr).contains("no OpenCL"), has_notice);
    }
}

#[requires(rocm, pocl, opencl_headers)]
#[test]
fn calls_of_forked_child_are_not_recorded() {
    let rocm = get_rocm_installations().remove(0);
    let log =
        EventLog::record(&build_c_plugin(&[CALLS]).path, create_run(&rocm, "many_calls_in_child"));
    assert_eq!(log.parse_lines("returned").len(), 13);
}

#[requires(rocm, pocl, opencl_headers)]
#[test]
fn runtime_can_unload_agent_and_restart() {
    for rocm in get_rocm_installations() {
        let log = EventLog::record(&get_rust_plugin(), create_run(&rocm, "restart"));
        log.assert_correlated(40);
        assert_eq!(log.get_host_summary(), "host 0 40 0");
    }
}

/// The thread and the name of each call that has kernels, with their grids.
fn read_flows(trace: &Path) -> Vec<(u32, String, Vec<u64>)> {
    let (mut reader, mut calls) = (Reader::new(File::open(trace).unwrap()).unwrap(), Vec::new());
    let mut grids = HashMap::<_, Vec<_>>::new();
    while let Some(entry) = reader.next_entry().unwrap() {
        match entry {
            Entry::Call(call, _) => calls.push((call.id, call.thread, call.name.to_owned())),
            Entry::Dispatch(dispatch, _) => {
                grids.entry(dispatch.call).or_default().push(dispatch.grid[0])
            }
            Entry::Process(_) | Entry::Incomplete(..) => {}
        }
    }
    calls
        .into_iter()
        .filter_map(|(id, thread, name)| Some((thread, name, grids.remove(&id)?)))
        .collect()
}

#[requires(rocm, perfetto, pocl, opencl_headers)]
#[test]
fn trace_has_flows_from_calls_to_kernels_and_merge_keeps_them() {
    let rocm = get_rocm_installations().remove(0);
    let directory = tempfile::tempdir().unwrap();
    let [threads, edge_cases, short, merged] =
        ["threads", "edge_cases", "short", "merged"].map(|name| directory.path().join(name));
    let trace = |run: Run, out: &Path| {
        run.plugin(&format!("trace:out='{}'", out.display())).assert_success()
    };

    let stdout = trace(create_run(&rocm, "threads"), &threads).stdout;
    let launches = read_flows(&threads);
    assert_eq!(launches.len(), 1000);
    for (thread, name, grids) in &launches {
        assert_eq!((name.as_str(), grids.len()), ("clEnqueueNDRangeKernel", 1));
        assert!(stdout.contains(&format!("launch grid={} thread={thread} ", grids[0])));
    }
    trace(create_run(&rocm, "edge_cases"), &edge_cases);
    assert_eq!(read_flows(&edge_cases)[3].2, [5000, 5001]);
    for (is_paused, has_the_last_call) in [("1", false), ("0", true)] {
        trace(
            create_run(&rocm, "underscore_exit_after_call").env("AQLHOOK_PAUSED", is_paused),
            &short,
        );
        // A paused plugin has no record, and so no file.
        let bytes = fs::read(&short).unwrap_or_default();
        assert_eq!(bytes.windows(8).any(|name| name == b"clFinish"), has_the_last_call);
    }

    let mut report = Command::new(AQLHOOK);
    let report = report
        .arg("report")
        .args([&threads, &edge_cases, &threads])
        .arg("--merge")
        .arg(&merged)
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&report.stdout).contains("dispatches: 1007,"), "{report:?}");

    let script =
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/scripts/check_perfetto_schema.py");
    let output = Command::new("python3").arg(script).arg(merged).output().unwrap();
    assert_eq!(output.stdout, b"2 1007 1007\n1005 calls lead to 1006 kernels\n", "{output:?}");
}

#[requires(opencl_headers)]
#[test]
fn dispatch_table_matches_headers() {
    let mut assertions = headers::Assertions::default();
    // The size of the result and of each argument, a digit each.
    assertions.declare(
        "template <class R, class... A> constexpr long long sizes(R (*)(A...)) {
            long long digits = sizeof(R);
            return ((digits = 10 * digits + sizeof(A)), ...);
        }\n",
    );
    for (name, offset, sizes) in aqlhook_rocr::opencl::iter_detoured_entries() {
        let name = name.to_str().unwrap();
        assertions.equal(&format!("offsetof(cl_icd_dispatch, {name})"), offset);
        let digits: String = sizes.iter().map(usize::to_string).collect();
        assertions.equal(&format!("sizes(cl_api_{name}{{}})"), digits);
    }
    assertions.equal("table_bytes", DISPATCH_TABLE_BYTES);
    assertions.equal("sizeof(Agent)", size_of::<VdiAgent>());
    assertions.equal(
        "offsetof(Callbacks, status_changed)",
        offset_of!(VdiAgentCallbacks, event_status_changed),
    );
    assertions.check(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/headers"),
        &["opencl.h"],
    );
}
