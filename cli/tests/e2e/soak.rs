//! Many producers, queues and GPUs under real ROCr, with plugins switched throughout.
//! `docs/internals/soak.md` has the command for the long form.

use std::collections::HashMap;
use std::time::Instant;

use aqlhook_test_support::requires;

use crate::support::{AQLHOOK, Outcome, Rocm, Run, get_rocm_installations, lock_cpu};

const DEFAULT_PACKET_COUNT: u64 = 100_000;
const MIB: u64 = 1 << 20;

/// The maximum growth of each resource from the second quarter of a run to the last, for any run
/// length. Pools grow to the largest backlog so far, so the limits double for a run without
/// warm-up.
const GROWTH_LIMITS: [(&str, u64); 5] = [
    ("heap", 16 * MIB),
    ("resident", 48 * MIB),
    ("mappings", 40),
    ("threads", 8),
    ("descriptors", 4),
];

fn create_soak_run(rocm: &Rocm, packets: u64) -> Run {
    let code = rocm.build_code_object("store_constant.cl", "gfx90a");
    // The program has its own hang detection.
    let run = Run::with_timeout(AQLHOOK, "24h", rocm.build_program("soak.cpp")).arguments(["soak"]);
    let run = run.gpu_options("gpus=4,unruly").plugin("capture:out=/dev/null");
    let run = run.plugin(&format!("'{}'", rocm.build_library("soak_plugin.cpp").display()));
    let run = run.plugin("trace:out=/dev/null,top=0; validate; watchdog:timeout=50s");
    let run = run.env("TEST_TOOL", rocm.build_library("api_table_tool.c")).env("CODE_OBJECT", code);
    // The large malloc cache of the other tests would retain freed memory.
    let run = run.env("GLIBC_TUNABLES", "");
    run.env("AQLHOOK", AQLHOOK).env("SOAK_PACKETS", packets.to_string())
}

/// The `key=number` pairs of each line that starts with `kind`.
fn parse_counters<'a>(outcome: &'a Outcome, kind: &str) -> Vec<HashMap<&'a str, u64>> {
    let pair =
        |word: &'a str| word.split_once('=').map(|(key, value)| (key, value.parse().unwrap()));
    let lines = outcome.stdout.lines().filter(|line| line.starts_with(kind));
    lines.map(|line| line.split(' ').filter_map(pair).collect()).collect()
}

/// Returns the resources that exceed `GROWTH_LIMITS`. A leak raises the minimum of a quarter, and a
/// burst of work does not.
fn find_leaks(outcome: &Outcome) -> Vec<&'static str> {
    let samples = parse_counters(outcome, "sample");
    let has_warmed_up = outcome.stdout.starts_with("warmed up");
    let has_grown = |&(name, growth_limit): &(&str, u64)| {
        let quarters = samples.chunks_exact(samples.len() / 4);
        let minima = Vec::from_iter(
            quarters.filter_map(|quarter| quarter.iter().map(|sample| sample[name]).min()),
        );
        let maximum = samples.iter().map(|sample| sample[name]).max().unwrap();
        println!("{name}: minimum of each quarter {minima:?}, maximum {maximum}");
        minima[3] > minima[1] + growth_limit * if has_warmed_up { 1 } else { 2 }
    };
    // A sanitizer has its own heap, and quarantines freed memory.
    let skipped = if std::env::var_os("ASAN_OPTIONS").is_some() { 3 } else { 0 };
    GROWTH_LIMITS.into_iter().skip(skipped).filter(has_grown).map(|(name, _)| name).collect()
}

#[requires(rocm, clang)]
#[test]
fn nothing_is_lost_duplicated_reordered_or_leaked() {
    let _cpu_lock = lock_cpu();
    let requested_count = std::env::var("AQLHOOK_SOAK_PACKETS").ok();
    let packets = requested_count
        .map_or(DEFAULT_PACKET_COUNT, |value| value.parse().expect("a number of packets"));
    for rocm in get_rocm_installations() {
        let run = create_soak_run(&rocm, packets);
        let (start, outcome) = (Instant::now(), run.assert_success());
        let totals = outcome.stdout.lines().last().unwrap();
        println!("{}, {:.0?}\n{}{totals}", rocm.prefix.display(), start.elapsed(), outcome.stderr);
        assert_eq!(find_leaks(&outcome), [""; 0]);

        let totals = &parse_counters(&outcome, "totals")[0];
        assert!(totals["originals"] >= packets);
        assert!(totals.values().all(|&count| count > 0));
        // Any other line is a finding, a failure, or a dispatch that `trace` never saw complete.
        let expected_messages =
            ["virtual GPU: no GPU", "capture: wrote", "trace: wrote", "trace: dispatches:"];
        assert!(
            outcome
                .stderr
                .lines()
                .all(|line| expected_messages.iter().any(|message| line.contains(message)))
        );
        let (_, rest) = outcome.stderr.split_once("trace: dispatches: ").unwrap();
        let recorded: u64 = rest.split(',').next().unwrap().parse().unwrap();
        let maximum = totals["originals"] + totals["copies"] - totals["untraced"];
        assert!((totals["traced"]..=maximum).contains(&recorded));
    }
}

#[requires(rocm, clang)]
#[test]
fn each_injected_fault_is_detected() {
    let _cpu_lock = lock_cpu();
    let rocm = get_rocm_installations().remove(0);
    let create_faulty_run =
        |fault| create_soak_run(&rocm, DEFAULT_PACKET_COUNT / 20).env("SOAK_FAULT", fault);
    for (fault, message) in [
        ("lose", "soak: lost"),
        ("double", "soak: duplicated"),
        ("reorder", "soak: lost or reordered"),
        ("tear", "soak: torn"),
        ("marker", "soak: a marker had a wrong id"),
        ("signal", "soak: a completion signal is off by -1"),
        ("switch", "soak: a plugin toggle had no effect"),
    ] {
        create_faulty_run(fault).assert_failure(message);
    }
    let leaks = find_leaks(&create_faulty_run("leaks").assert_success());
    assert!(leaks.ends_with(&["threads", "descriptors"]), "{leaks:?}");
    assert!(leaks.len() == GROWTH_LIMITS.len() || std::env::var_os("ASAN_OPTIONS").is_some());
}
