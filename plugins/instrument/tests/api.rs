//! The swaps and the report of the `instrument` plugin.

use aqlhook::aql::KernelDispatch;
use aqlhook::sim::{self, Call, Gpu, Parameter};
use aqlhook_instrument::Instrument;

fn create_parameters() -> [Parameter; 2] {
    [Parameter::value::<u64>("bin"), Parameter::pointer("probe")]
}

fn count_launch(call: &Call) {
    call.write(call.argument::<u64>("probe") + 8 * call.argument::<u64>("bin"), &[5u64]);
}

/// Returns the plugin's output for the launches that `program` returns.
fn run_plugin(options: &str, program: impl Fn(&Gpu) -> Vec<KernelDispatch>) -> String {
    let (gpu, directory) = (Gpu::new(), tempfile::tempdir().unwrap());
    let path = directory.path().join("out");
    let plugin = gpu.load::<Instrument>(&format!("out='{}',{options}", path.display())).unwrap();
    let queue = gpu.queue(64);
    queue.submit(program(&gpu));
    gpu.run();
    let report = plugin.command("report").unwrap();
    gpu.finish();
    let written = std::fs::read_to_string(path).unwrap();
    assert!(written.ends_with(&report), "{written}{report}");
    written
}

fn program(gpu: &Gpu) -> Vec<KernelDispatch> {
    let all = create_parameters();
    let code = gpu.load_code_object(sim::code_object([
        ("work", &all[..1]),
        ("__amd_crk_workPv", &all[..]),
        ("work_plain", &all[..1]),
        ("lone\n", &[][..]),
    ]));
    code.kernel("__amd_crk_workPv").runs(count_launch);
    let mut launches = Vec::from([1u64, 10, 1, 1].map(|bin| code.kernel("work").dispatch((bin,))));
    launches.push(code.kernel("lone\n").dispatch(()));
    launches
}

#[test]
fn report_shows_histograms_and_declined_kernels() {
    let (long, short) = ("#".repeat(40), "#".repeat(14));
    assert_eq!(
        run_plugin("kernel=.", program),
        format!(
            "swapped work: 4 dispatches\n   1  15  {long}\n  10   5  {short}\n\
             not swapped lone\\n: 1 dispatch: its code object has no kernel __amd_crk_lone\\nPv\n"
        )
    );
}

#[test]
fn each_lists_the_sampled_dispatches() {
    let written = run_plugin("kernel=work,skip=1,every=2,each,bits=32", program);
    let start =
        "queue=1 index=1 20=5 kernel=work\nqueue=1 index=3 2=5 kernel=work\nswapped work: 2";
    assert!(written.starts_with(start), "{written}");
    assert_eq!(
        run_plugin("kernel=other", program),
        "nothing swapped: no dispatch passed the filter\n"
    );
}

#[test]
fn clone_with_no_extra_argument_needs_no_buffer() {
    let options = "kernel=work,clone=<name>_plain";
    assert_eq!(run_plugin(&format!("{options},buffer=0"), program), "swapped work: 4 dispatches\n");
    assert!(
        run_plugin(options, program)
            .starts_with("not swapped work: 4 dispatches: the clone expects")
    );
}

#[test]
fn clones_load_from_a_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, sim::code_object([("other", &create_parameters()[..])])).unwrap();
    let options = format!("kernel=work,clone=other,count=1,from='{}'", file.path().display());
    let written = run_plugin(&options, |gpu| {
        gpu.bind("other", count_launch);
        program(gpu)
    });
    assert!(written.starts_with("swapped work: 1 dispatch\n  1  5  #"), "{written}");
}

#[test]
fn invalid_options_are_rejected_with_their_cause() {
    let directory = env!("CARGO_MANIFEST_DIR");
    for (options, cause) in [
        ("bits=16".into(), "32 or 64"),
        ("buffer=1GiB".into(), "256 MiB at most"),
        ("clone=' '".into(), "`clone`"),
        (format!("from='{directory}/missing'"), "No such file"),
        (format!("from='{directory}'"), "not a regular file"),
        (format!("from='{directory}/Cargo.toml'"), "no linked AMD GPU code object"),
    ] {
        let error = Gpu::new().load::<Instrument>(&options).err().unwrap().to_string();
        assert!(error.contains(cause), "{options}: {error}");
    }
}
