//! Clones and side kernels from a plugin's own file, and probes that launches share.

use std::path::PathBuf;

use aqlhook::aql::KernelDispatch;
use aqlhook::sim::{self, Call, Gpu, Parameter, Switch};
use aqlhook::{
    Clones, CodeFile, Host, Info, Needs, Opt, Plugin, Queue, Result, Rewriter, SideKernel,
};
use aqlhook_test_support::clang;
use aqlhook_test_support::requires;

const CLONE: &str = "__amd_crk_countPv";

/// Records each kernel's cumulative count, or why the swap was declined. A kernel `end` in the file
/// runs as an epilogue.
struct Totals {
    file: CodeFile,
    clones: Clones,
    entries: Vec<String>,
}

impl Plugin for Totals {
    const INFO: Info = Info::new("totals", "For tests")
        .needs(Needs::KERNELS)
        .needs(Needs::COMPLETION)
        .options(&[Opt::path("from", "the file")]);

    fn new(host: &Host) -> Result<Self> {
        let file = CodeFile::open(host, &host.option::<PathBuf>("from")?)?;
        Ok(Self { clones: Clones::new(host).in_file(file.clone()), file, entries: Vec::new() })
    }

    fn rewriter(&mut self, queue: &Queue) -> Rewriter<Self> {
        let (clones, end) = (self.clones.clone(), self.file.kernel(queue.agent(), "end").ok());
        let rewriter = Rewriter::<Self>::new(move |batch, out| {
            for dispatch in batch.dispatches() {
                let probe = clones
                    .of(dispatch.kernel())
                    .and_then(|clone| out.swap_with_shared_probe::<u32>(dispatch, clone, (), 2))
                    .map_err(|declined| declined.to_string());
                let edit = out.forward(dispatch).before_resume(move |plugin, done| {
                    let counts = probe.map(|probe| Vec::from_iter(probe.read(done)));
                    plugin
                        .entries
                        .push(counts.map_or_else(|reason| reason, |counts| format!("{counts:?}")));
                });
                if let Some(end) = &end {
                    edit.epilogue(SideKernel::new(end, 1, 1), (7u32,));
                }
            }
        });
        rewriter.with_swaps(0)
    }

    fn command(&mut self, _: &[&str]) -> Result<String> {
        Ok(std::mem::take(&mut self.entries).join("; "))
    }
}

fn load_plugin(gpu: &Gpu, bytes: &[u8]) -> Result<Switch, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    gpu.bind(CLONE, |call: &Call| {
        let probe = aqlhook::bytemuck::pod_read_unaligned(&call.kernargs()[..8]);
        call.write(probe, &[call.read::<u32>(probe, 1)[0] + 1]);
    });
    gpu.load::<Totals>(&format!("from='{}'", file.path().display()))
        .map_err(|error| error.to_string())
}

fn create_clone_file() -> Vec<u8> {
    sim::code_object([(CLONE, &[Parameter::pointer("probe")][..])])
}

fn compile_counter(isa: &str, flags: &[&str]) -> Vec<u8> {
    clang::compile(&["counter.cl"], isa, 5, &[&["-cl-std=CL2.0"], flags].concat())
}

fn create_bundle(parts: &[&[u8]]) -> Vec<u8> {
    let (mut start, mut offset) = (b"__CLANG_OFFLOAD_BUNDLE__".to_vec(), 32 + 25 * parts.len());
    start.extend(parts.len().to_le_bytes());
    for part in parts {
        start.extend([offset, part.len(), 1].map(usize::to_le_bytes).as_flattened());
        start.push(b'?');
        offset += part.len();
    }
    [start, parts.concat()].concat()
}

#[test]
fn each_loaded_kernel_has_its_own_clone_and_probe_until_unload() {
    let gpu = Gpu::new();
    let plugin = load_plugin(&gpu, &create_clone_file()).unwrap();
    let (queue, other) = (gpu.queue(64), gpu.queue(64));
    let mut addresses = Vec::new();
    for _ in 0..2 {
        let kernel = gpu.define("count", &[]);
        for queue in [&queue, &other, &queue] {
            queue.submit([kernel.dispatch(())]);
            gpu.run();
        }
        assert_eq!(plugin.command("").unwrap(), "[1, 0]; [2, 0]; [3, 0]");
        addresses.push(
            other.received().iter().rev().find_map(|received| received.packet.launch()).unwrap(),
        );
        kernel.unload();
    }
    assert_eq!(
        addresses[0].kernel_object(),
        addresses[1].kernel_object(),
        "the address of the unloaded clone is reused"
    );
}

#[test]
fn clone_of_a_clone_gets_both_probes_and_unloads_with_the_original() {
    let gpu = Gpu::new();
    let (name, probes) =
        (format!("__amd_crk_{CLONE}Pv"), ["first", "second"].map(Parameter::pointer));
    gpu.bind(&name, |call| {
        call.write(call.argument("first"), &[1u32]);
        call.write(call.argument("second"), &[2u32]);
    });
    let files = [create_clone_file(), sim::code_object([(name, &probes[..])])];
    let plugins = files.map(|file| load_plugin(&gpu, &file).unwrap());
    let (queue, kernel) = (gpu.queue(64), gpu.define("count", &[]));
    queue.submit([kernel.dispatch(())]);
    gpu.run();
    assert_eq!(plugins.map(|plugin| plugin.command("").unwrap()), ["[1, 0]", "[2, 0]"]);

    let clone_address = queue.received()[0].packet.launch().unwrap().kernel_object();
    kernel.unload();
    let mut reused = (0..3).map(|_| gpu.load_code_object(create_clone_file()).load_range());
    assert!(reused.any(|range| range.contains(&clone_address)));
}

#[requires(clang)]
#[test]
fn clone_file_must_match_the_isa_and_share_the_originals_variables() {
    let shared = ["-DCLONE", "-DSHARED", "-Wl,-z,undefs"];
    let original = compile_counter("gfx90a", &[]);
    let [compatible, foreign] = ["gfx90a", "gfx942"].map(|isa| compile_counter(isa, &shared));
    let (own_copy, bare) =
        (compile_counter("gfx90a", &["-DCLONE"]), sim::code_object([("count", &[][..])]));
    for (file, original, expected) in [
        (&compatible, &original, "[1, 0]"),
        (&create_bundle(&[b"", &foreign, &compatible]), &original, "[1, 0]"),
        (&own_copy, &bare, "[1, 0]"),
        (&foreign, &original, "the file is for gfx942, and the GPU is a gfx90a"),
        (&own_copy, &original, "its own copy of the variable `counter`"),
        (&compatible, &bare, "extern variable `counter` is defined nowhere"),
        (&original, &original, "the file has no kernel __amd_crk_countPv"),
    ] {
        let gpu = Gpu::new();
        let (plugin, queue) = (load_plugin(&gpu, file).unwrap(), gpu.queue(64));
        queue.submit([gpu.load_code_object(original.clone()).kernel("count").dispatch(())]);
        gpu.run();
        let actual = plugin.command("").unwrap();
        assert!(actual.contains(expected), "{actual}");
    }
}

#[test]
fn corrupt_clone_file_is_rejected() {
    let intact = create_bundle(&[&create_clone_file()]);
    for length in (0..intact.len()).step_by(7) {
        assert!(
            load_plugin(&Gpu::new(), &intact[..length])
                .is_err_and(|error| error.contains("cannot use"))
        );
    }
    assert!(load_plugin(&Gpu::new(), b"CCOB....").is_err_and(|error| error.contains("compressed")));
}

#[test]
fn epilogue_runs_after_an_unswapped_kernel_only_with_valid_arguments() {
    for (parameter, fits) in
        [(Parameter::value::<u32>("value"), true), (Parameter::value::<u64>("value"), false)]
    {
        let gpu = Gpu::new();
        let plugin = load_plugin(&gpu, &sim::code_object([("end", &[parameter][..])])).unwrap();
        let (queue, done) = (gpu.queue(64), gpu.signal(1));
        queue.submit([KernelDispatch { completion_signal: done, ..KernelDispatch::new(64) }]);
        gpu.run();
        let launches =
            queue.received().iter().filter_map(|received| received.packet.launch()).count();
        assert_eq!((launches, gpu.value(done)), (1 + usize::from(fits), 0));
        let failure = "cannot launch end: the kernel expects arguments of [8] bytes";
        assert_eq!(
            plugin.failure().map(|error| error.starts_with(failure)),
            (!fits).then_some(true)
        );
    }
}
