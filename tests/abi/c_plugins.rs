//! Plugins in C and C++, loaded from their libraries on the simulator.

use std::time::Duration;

use aqlhook::aql::{Barrier, ExtendedDispatch, KernelDispatch, Packet};
use aqlhook::sim::{self, Gpu, LoadedKernel, Parameter, Queue, Switch};
use aqlhook_test_support::c_plugins::Library;

/// Runs a test on `tables.c` as C, and as C++, which wraps each function. The test returns what the
/// plugin should have written.
fn run_with_tables_plugin(options: &str, test: impl Fn(&Gpu, &Queue, &Switch) -> String) {
    for language in ["-xc", "-xc++"] {
        let (library, gpu) =
            (Library::build("tests/fixtures/plugins/tables.c", &[language]), Gpu::new());
        let plugin = gpu.load_library(&library.with(options)).unwrap();
        let queue = gpu.queue(64);
        let expected = test(&gpu, &queue, &plugin);
        gpu.finish();
        assert_eq!(plugin.failure().is_some(), options == "act=fail", "{:?}", plugin.failure());
        drop((queue, plugin, gpu));
        assert_eq!(library.output(), expected, "{language}");
    }
}

/// The kernel of each packet that hardware has run; 0 for a barrier.
fn get_kernel_objects(queue: &Queue) -> Vec<u64> {
    queue
        .received()
        .iter()
        .map(|received| received.packet.launch().map_or(0, |launch| launch.kernel_object()))
        .collect()
}

fn define_store_kernel(gpu: &Gpu, name: &str) -> LoadedKernel {
    gpu.define(name, &[Parameter::pointer("out"), Parameter::value::<f32>("value")])
        .runs(|call| call.write(call.argument("out"), &[call.argument::<f32>("value")]))
}

#[test]
fn plugin_edits_marks_and_flushes() {
    run_with_tables_plugin("act=edit", |gpu, queue, _| {
        queue.submit([10, 20, 30, 40].map(KernelDispatch::new));
        gpu.run();
        assert_eq!(get_kernel_objects(queue), [0, 10, 11, 31, 41, 42]);
        assert_eq!(queue.received()[0].packet, Barrier::after_earlier_packets().into());
        assert_eq!(queue.doorbells(), 2);
        "index 2 has id 3\nindex 3 has id 4\n".into()
    });
}

#[test]
fn plugin_uses_options_agents_events_ticks_and_output() {
    run_with_tables_plugin("act=host,period=5ms", |gpu, _, _| {
        gpu.advance(Duration::from_millis(5));
        gpu.advance(Duration::from_millis(5));
        format!(
            "agent 1 is a gfx90a\n{:>2048}\nqueue of 64 slots\ntick at 5000000\nrewriter destroyed\ndestroyed\n",
            "wide"
        )
    });
}

#[test]
fn dispatch_formatting_matches_rust() {
    run_with_tables_plugin(r"act=describe,find=^\w+\(", |gpu, queue, plugin| {
        let out = gpu.allocate(&[0f32]);
        let classic = KernelDispatch {
            setup: 2,
            grid_size: [6, 5, 1],
            ..define_store_kernel(gpu, "_Z5storePff").dispatch((out, 2.5f32))
        };
        let extended = ExtendedDispatch {
            setup: 3,
            workgroup_size: [2, 3, 4],
            cluster_size: [5, 6, 7],
            cluster_count_x: u32::MAX,
            cluster_count_y: 8,
            cluster_count_z: 9,
            ..ExtendedDispatch::new(gpu.define("red\x1b[31m\n", &[]).object())
        };
        let unnamed = KernelDispatch::new(64);
        queue.submit([
            Packet::from(classic),
            Barrier::new().into(),
            extended.into(),
            unnamed.into(),
        ]);
        assert_eq!(plugin.findings(), 1);
        let [x, y, z] = extended.grid_size();
        format!(
            "{classic}\nstore(float*, float) 2D 6x5x1 out={out:#x} value=2.5\n\
             {extended}\nred\\u{{1b}}[31m\\n 3D {x}x{y}x{z}\n{unnamed}\n(unnamed) 1D 1x1x1\n"
        )
    });
}

#[test]
fn completion_callback_reads_buffers_and_memory() {
    run_with_tables_plugin("act=complete", |gpu, queue, _| {
        let kernel = define_store_kernel(gpu, "store").takes(Duration::from_nanos(1234));
        queue.submit([kernel.dispatch((gpu.allocate(&[0f32]), 2.5f32))]);
        "it left 2.5\ntook 1234 ns, buffer filled, data end\n".into()
    });
}

#[test]
fn swap_runs_between_prologue_and_epilogue() {
    run_with_tables_plugin("act=swap", |gpu, queue, _| {
        let [first, step] = ["first", "step"].map(Parameter::value::<f32>);
        let clone = [first, step.clone(), Parameter::pointer("probe")];
        let side = [Parameter::pointer("probe"), step];
        let append = |call: &sim::Call, digit: &str| {
            let current = call.read::<f32>(call.argument("probe"), 1)[0];
            call.write(call.argument("probe"), &[current * 10.0 + call.argument::<f32>(digit)]);
        };
        gpu.bind("side", move |call| append(call, "step"));
        gpu.bind("__amd_crk_workPv", move |call| {
            ["first", "step"].iter().for_each(|name| append(call, name))
        });
        let kernels = [("work", &clone[..1]), ("__amd_crk_workPv", &clone), ("side", &side)];
        let code = gpu.load_code_object(sim::code_object(kernels));
        gpu.run();
        queue.submit([code.kernel("work").dispatch((2f32,))]);
        "the clone expects arguments of [4, 8] bytes from the plugin, which passed other sizes\n\
         the probe holds 1234\n"
            .into()
    });
}

#[test]
fn command_opens_a_gate() {
    run_with_tables_plugin("act=gate", |gpu, queue, plugin| {
        queue.submit([KernelDispatch::new(10)]);
        gpu.run();
        assert_eq!(plugin.command("do not open"), Err("3 words".into()));
        assert!(!get_kernel_objects(queue).contains(&10));
        assert_eq!(plugin.command("open"), Ok("opened".into()));
        gpu.run();
        assert!(get_kernel_objects(queue).contains(&10));
        String::new()
    });
}

#[test]
fn retained_code_object_outlives_its_unload() {
    run_with_tables_plugin("act=code", |gpu, _, _| {
        let bytes = sim::code_object([("_Z4idlev", &[][..])]);
        gpu.load_code_object(bytes.clone()).unload();
        format!("ELF of {} bytes for amdgcn-amd-amdhsa--gfx90a holds 1: idle()\n", bytes.len())
    });
}

#[test]
fn failure_disables_the_plugin_without_packet_loss() {
    run_with_tables_plugin("act=fail", |gpu, queue, plugin| {
        queue.submit([10, 20].map(KernelDispatch::new));
        gpu.run();
        assert_eq!(plugin.failure(), Some(r#"not so: !is_action("fail")"#));
        assert_eq!(get_kernel_objects(queue), [10, 20]);
        String::new()
    });
}

#[test]
fn exception_disables_the_plugin_and_frees_its_lambdas() {
    let library = Library::build("tests/fixtures/plugins/throws.cpp", &[]);
    let error = Gpu::new().load_library(&library.with("in=constructor")).err().unwrap();
    assert_eq!(error.to_string(), "plugin throws did not start: thrown in constructor");

    let throw_sites =
        "rewriter rewrite gate marker before_resume completion function event tick command finish";
    let causes = throw_sites
        .split(' ')
        .map(|throw_site| (throw_site, Some(format!("thrown in {throw_site}"))));
    let others =
        [("number", Some("it threw a type other than std::exception".into())), ("nowhere", None)];
    for (throw_site, cause) in causes.chain(others) {
        let gpu = Gpu::new();
        let plugin = gpu.load_library(&library.with(&format!("in={throw_site}"))).unwrap();
        let queue = gpu.queue(64);
        queue.submit([10, 20].map(KernelDispatch::new));
        gpu.advance(Duration::from_secs(1));
        let _ = plugin.command("anything");
        gpu.finish();
        assert_eq!(plugin.failure(), cause.as_deref());
        assert_eq!(
            Vec::from_iter(get_kernel_objects(&queue).into_iter().filter(|&object| object != 0)),
            [10, 20],
            "{throw_site}"
        );
        drop((queue, plugin, gpu));
        let expected_suffix =
            if cause.is_some() { " 1 owners\n" } else { "6 callbacks, 1 owners\n" };
        assert!(library.output().ends_with(expected_suffix), "{throw_site}: {}", library.output());
    }
}

#[test]
fn plugin_table_is_read_up_to_the_common_size() {
    for (size, expected) in [
        ("-DSIZE=offsetof(aqlhook_plugin, finish)", "rewrite\n"),
        ("-DSIZE=sizeof table", "rewrite\nfinish\n"),
    ] {
        let (library, gpu) =
            (Library::build("tests/fixtures/plugins/versioned.c", &[size]), Gpu::new());
        gpu.load_library(&library.with("")).unwrap();
        gpu.queue(64).submit([KernelDispatch::new(10)]);
        gpu.finish();
        assert_eq!(library.output(), expected);
    }
}

#[test]
fn kernel_functions_accept_null_without_needs_kernels() {
    let (library, gpu) =
        (Library::build("tests/fixtures/plugins/missing_needs.c", &[]), Gpu::new());
    gpu.load_library(&library.with("")).unwrap();
    gpu.queue(64).submit([KernelDispatch::new(10)]);
    gpu.finish();
    assert_eq!(library.output(), "(no kernel) 0\n");
}
