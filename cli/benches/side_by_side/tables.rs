//! The workloads on queues, as Markdown tables. Times are nanoseconds for a packet.

use crate::runner::{BenchmarkRunner, Measurements, Variant};

pub type Table = (&'static str, fn(&BenchmarkRunner));

pub const ALL: [Table; 9] = [
    ("C handlers", bench_handlers),
    ("Loaded plugins, against as many of ROCr's handlers", bench_loaded_plugins),
    ("Shipped plugins, against one of ROCr's handlers", bench_shipped_plugins),
    ("Producers and queues, with one handler", bench_contention),
    ("A rewrite that keeps the ring full", bench_full_ring),
    ("HIP, against one of ROCr's handlers", bench_hip),
    ("Whole runs", bench_whole_runs),
    ("A store to an ordinary signal", bench_signal_store),
    ("Start-up with 50,000 kernels", bench_startup),
];

pub fn print_heading(columns: &[&str]) {
    println!("| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

fn format_cell(value: Option<f64>) -> String {
    value.map_or("fails".into(), |value| format!("{value:.*}", usize::from(value.abs() < 99.95)))
}

fn get_overhead(variant: &Measurements, plain: &Measurements, name: &str) -> Option<f64> {
    Some(variant.get(name)? - plain.get(name)?)
}

/// Formats `baseline`, `aqlhook` and their ratio. The ratio is omitted below 0.1 ns, which is
/// noise.
fn format_comparison(baseline: Option<f64>, aqlhook: Option<f64>) -> String {
    let ratio = baseline.zip(aqlhook).filter(|(baseline, aqlhook)| baseline.min(*aqlhook) > 0.1);
    let ratio =
        ratio.map_or(String::new(), |(baseline, aqlhook)| format_cell(Some(baseline / aqlhook)));
    format!("{} | {} | {ratio}", format_cell(baseline), format_cell(aqlhook))
}

fn print_cost_heading() {
    print_heading(&["", "Plain", "ROCr adds", "aqlhook adds", "Ratio", "99.9%: ROCr", "aqlhook"]);
}

fn print_cost_row(
    runner: &BenchmarkRunner,
    name: &str,
    workload: &str,
    handlers: usize,
    aqlhook: Variant,
) {
    let rocr = Variant::with_other_tool("", &format!("HANDLERS={handlers}"));
    let [plain, rocr, aqlhook] =
        runner.compare(workload, [Variant::with_other_tool("", ""), rocr, aqlhook]);
    let medians = format_comparison(
        get_overhead(&rocr, &plain, "median"),
        get_overhead(&aqlhook, &plain, "median"),
    );
    let [rocr_tail, aqlhook_tail] = [rocr, aqlhook]
        .map(|variant| variant.get("tail").map_or(String::new(), |&time| format_cell(Some(time))));
    let plain = format_cell(plain.get("median").copied());
    println!("| {name} | {plain} | {medians} | {rocr_tail} | {aqlhook_tail} |");
}

/// Returns a workload with batches of `size` packets, and a ring large enough for one round.
fn format_batch_workload(size: usize) -> String {
    let (round, slots) = if size > 4096 { (size, 2 * size) } else { (4096, 16_384) };
    format!("submit BATCH={size} ROUND={round} SLOTS={slots}")
}

fn bench_handlers(runner: &BenchmarkRunner) {
    print_cost_heading();
    let row = |name: &str, workload: &str, count: usize, extra_settings: &str| {
        let aqlhook = Variant::with_aqlhook(&format!("HANDLERS={count} {extra_settings}"), &[]);
        print_cost_row(runner, name, workload, count, aqlhook);
    };
    for count in [0, 1, 2, 4, 8, 16] {
        row(&format!("chain of {count}"), &format_batch_workload(1), count, "");
    }
    row("a marker and two barriers", "submit MARKERS=1", 1, "");
    for size in [8, 256, 16_384] {
        row(&format!("no handler, batches of {size}"), &format_batch_workload(size), 0, "");
        row(&format!("one, batches of {size}"), &format_batch_workload(size), 1, "");
        row(
            "the same with `AQLHOOK_C_BATCHES=1`",
            &format_batch_workload(size),
            1,
            "AQLHOOK_C_BATCHES=1",
        );
    }
}

fn bench_loaded_plugins(runner: &BenchmarkRunner) {
    print_cost_heading();
    for (language, plugin) in [("Rust", &runner.rust_plugin), ("C", &runner.c_plugin)] {
        for (count, size) in [(1, 1), (4, 1), (16, 1), (1, 8), (1, 256), (16, 256), (1, 16_384)] {
            let (name, plugins) =
                (format!("{count} in {language}, batches of {size}"), vec![&**plugin; count]);
            print_cost_row(
                runner,
                &name,
                &format_batch_workload(size),
                count,
                Variant::with_aqlhook("", &plugins),
            );
        }
    }
    let behind = Variant::with_aqlhook("HANDLERS=1", &[&runner.rust_plugin]);
    print_cost_row(
        runner,
        "behind a handler's marker and two barriers",
        "submit MARKERS=1",
        1,
        behind,
    );
}

const SHIPPED: [&str; 7] =
    ["watchdog", "validate", "trace", "capture", "instrument", "log", "serialize"];

fn bench_shipped_plugins(runner: &BenchmarkRunner) {
    print_cost_heading();
    for name in SHIPPED {
        let plugin = runner.format_plugin(name);
        // `serialize` releases no kernel while the GPU is paused.
        for size in [1, 256].into_iter().filter(|_| name != "serialize") {
            let row = format!("`{name}`, batches of {size}");
            print_cost_row(
                runner,
                &row,
                &format_batch_workload(size),
                1,
                Variant::with_aqlhook("", &[&plugin]),
            );
        }
        let paused = Variant::with_aqlhook("AQLHOOK_PAUSED=1", &[&plugin]);
        print_cost_row(runner, &format!("`{name}`, paused"), &format_batch_workload(1), 1, paused);
    }
}

fn print_throughput_row(runner: &BenchmarkRunner, name: &str, workload: &str, metric: &str) {
    let variants =
        [Variant::with_other_tool("", "HANDLERS=1"), Variant::with_aqlhook("HANDLERS=1", &[])];
    let [rocr, aqlhook] =
        runner.compare(workload, variants).map(|variant| variant.get(metric).copied());
    println!("| {name} | {} |", format_comparison(rocr, aqlhook));
}

fn bench_contention(runner: &BenchmarkRunner) {
    print_heading(&["All of a packet's time", "ROCr", "aqlhook", "Ratio"]);
    for (producers, queues) in [(1, 1), (2, 1), (8, 1), (1, 64), (2, 64), (8, 64)] {
        let slots = if queues == 1 { 131_072 } else { 16_384 };
        let shape = format!("PRODUCERS={producers} QUEUES={queues} SLOTS={slots}");
        let name = format!("{producers} on {queues}");
        print_throughput_row(
            runner,
            &name,
            &format!("submit ROUND=65536 ROUNDS=11 {shape}"),
            "median",
        );
    }
}

fn bench_full_ring(runner: &BenchmarkRunner) {
    print_heading(&["Three packets for one, until they have run", "ROCr", "aqlhook", "Ratio"]);
    for slots in [64, 1024, 16_384] {
        let workload = format!("stream MARKERS=1 ROUND=65536 ROUNDS=5 SLOTS={slots}");
        print_throughput_row(runner, &format!("{slots} slots"), &workload, "step");
    }
    let [plain] = runner.compare(
        "stream MARKERS=1 ROUND=65536 ROUNDS=5",
        [Variant::with_other_tool("", "WRITES_BARRIERS=1")],
    );
    println!(
        "\nAn application that writes those packets to a plain queue takes {}.",
        format_cell(plain.get("step").map(|time| time * 3.0))
    );
}

fn bench_hip(runner: &BenchmarkRunner) {
    print_cost_heading();
    let (watchdog, trace) = (runner.format_plugin("watchdog"), runner.format_plugin("trace"));
    for (case, kernels) in [("launches", 4096), ("graph", 4096), ("graph", 40_960)] {
        for (name, aqlhook) in [
            ("one handler", Variant::with_aqlhook("HANDLERS=1", &[])),
            ("a Rust plugin", Variant::with_aqlhook("", &[&runner.rust_plugin])),
            ("`watchdog`", Variant::with_aqlhook("", &[&watchdog])),
            ("`trace`", Variant::with_aqlhook("", &[&trace])),
        ] {
            let name = format!("{case}, {kernels} kernels, {name}");
            print_cost_row(runner, &name, &format!("{case} ROUND={kernels}"), 1, aqlhook);
        }
    }
}

fn bench_whole_runs(runner: &BenchmarkRunner) {
    print_heading(&["Added to a dispatch", "Launching thread", "Whole run, output included"]);
    let tracer = std::env::var("AQLHOOK_BENCH_TRACER").ok();
    let sizes = SHIPPED.map(|name| (name, 100)).into_iter().chain([("trace", 1000)]);
    for (name, rounds) in sizes {
        let (workload, dispatches) = (format!("stream ROUNDS={rounds}"), f64::from(rounds * 2000));
        let print = |name: &str, variant: &Measurements, plain: &Measurements| {
            let wall_time =
                get_overhead(variant, plain, "wall_time").map(|duration| duration / dispatches);
            let launching = format_cell(get_overhead(variant, plain, "median"));
            println!(
                "| {name}, {dispatches} dispatches | {launching} | {} |",
                format_cell(wall_time)
            );
        };
        let (plain, aqlhook) = (
            Variant::with_other_tool("", ""),
            Variant::with_aqlhook("", &[&runner.format_plugin(name)]),
        );
        if let Some(tracer) = tracer.as_ref().filter(|_| name == "trace") {
            let [plain, aqlhook, other] =
                runner.compare(&workload, [plain, aqlhook, Variant::with_other_tool(tracer, "")]);
            print("`trace`", &aqlhook, &plain);
            print("the other tracer", &other, &plain);
        } else {
            let [plain, aqlhook] = runner.compare(&workload, [plain, aqlhook]);
            print(&format!("`{name}`"), &aqlhook, &plain);
        }
    }
}

fn print_trace_overhead_row(runner: &BenchmarkRunner, name: &str, workload: &str, unit: f64) {
    let variants = [
        Variant::with_other_tool("", ""),
        Variant::with_aqlhook("", &[&runner.format_plugin("trace")]),
    ];
    let [plain, aqlhook] =
        runner.compare(workload, variants).map(|variant| variant["median"] / unit);
    let share = (aqlhook / plain - 1.0) * 100.0;
    println!("| {name} | {plain:.1} | {:.1} | {share:.0}% |", aqlhook - plain);
}

fn bench_signal_store(runner: &BenchmarkRunner) {
    print_heading(&["Nanoseconds", "Alone", "`trace` adds", "Share"]);
    print_trace_overhead_row(runner, "a store", "store", 1.0);
}

fn bench_startup(runner: &BenchmarkRunner) {
    print_heading(&["Milliseconds to load it and launch one", "Alone", "`trace` adds", "Share"]);
    print_trace_overhead_row(runner, "from a file", "load", 1e6);
    print_trace_overhead_row(runner, "from a buffer", "load FROM_A_BUFFER=1", 1e6);
}
