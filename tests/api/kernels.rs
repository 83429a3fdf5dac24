//! Kernel identity on the simulator, with kernels that tests define.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use aqlhook::aql::{CodeProperties, KernelDescriptor, KernelDispatch};
use aqlhook::sim::{self, Gpu, Parameter};
use aqlhook::{Event, Host, Info, Kernel, Needs, Output, Plugin, Queue, Result, Rewriter};

/// Returns a function that launches kernel objects on a new queue and returns the kernels that its
/// rewriter resolved.
fn create_launcher(gpu: &Gpu) -> impl Fn(&[u64]) -> Vec<Kernel> {
    let (queue, seen) = (gpu.queue(8192), Arc::new(Mutex::new(Vec::new())));
    let record = Arc::clone(&seen);
    queue.add(Rewriter::new(move |batch, _| {
        record.lock().unwrap().extend(batch.dispatches().map(|launch| launch.kernel().clone()));
    }));
    move |objects| {
        queue.submit(objects.iter().copied().map(KernelDispatch::new));
        gpu.run();
        std::mem::take(&mut *seen.lock().unwrap())
    }
}

#[test]
fn kernarg_size_falls_back_to_the_metadata() {
    let gpu = Gpu::new();
    let complete = gpu.define("gemm", &[Parameter::pointer("a"), Parameter::value::<u64>("n")]);
    let descriptor = KernelDescriptor {
        kernarg_size: 0,
        kernel_code_properties: CodeProperties::new().with_enable_sgpr_kernarg_segment_ptr(true),
        ..*complete.descriptor().unwrap()
    };
    let image = sim::KernelImage {
        name: "gemm".into(),
        descriptor: zerocopy::transmute!(descriptor),
        metadata: complete.metadata_bytes().into(),
    };
    let code = gpu.load_code_object(sim::code_object_of("amdgcn-amd-amdhsa--gfx90a", 5, [&image]));
    let kernel = code.kernel("gemm");
    assert_eq!((kernel.kernarg_size(), kernel.arguments().len()), (16, 2));
}

#[test]
fn reused_address_resolves_to_the_new_kernel_and_retained_kernels_keep_their_name() {
    let gpu = Gpu::new();
    let launch = create_launcher(&gpu);
    let (old, unrelated) =
        (gpu.define("_Z3oldi", &[Parameter::value::<i32>("n")]), gpu.define("b", &[]));
    let address = old.object();
    let retained = launch(&[address, unrelated.object()]).remove(0);
    old.unload();
    drop(old);
    let unnamed = launch(&[address]).remove(0);
    assert!(
        !unnamed.is_named() && unnamed.code_object().is_none() && unnamed.arguments().is_empty()
    );
    assert_eq!((unnamed.name(), unnamed.mangled_name(), unnamed.id()), ("(unnamed)", "", 0));

    let new = gpu.define("new", &[]);
    assert_eq!(new.object(), address);
    assert_eq!(launch(&[address, unrelated.object()]), [(*new).clone(), (*unrelated).clone()]);
    assert_ne!(retained, *new);
    assert_eq!((retained.name(), retained.mangled_name()), ("old(int)", "_Z3oldi"));
    assert_eq!(retained.arguments()[0].name(), Some("n"));
}

#[test]
fn thousands_of_kernels_in_many_code_objects_keep_their_names() {
    let gpu = Gpu::new();
    let launch = create_launcher(&gpu);
    let load = |object| {
        let names = (0..50).map(|kernel| (format!("k{object}_{kernel}"), &[][..]));
        gpu.load_code_object(sim::code_object(names))
    };
    let objects = Vec::from_iter((0..100).map(load));
    let kernels = Vec::from_iter(objects.iter().flat_map(|object| object.kernels()));
    let addresses = Vec::from_iter(kernels.iter().map(Kernel::object));
    assert_eq!(kernels[123].name(), "k2_23");
    assert_eq!(launch(&addresses), kernels);

    objects.iter().step_by(2).for_each(|object| object.unload());
    for (index, seen) in launch(&addresses).iter().enumerate() {
        assert_eq!(seen.id(), if index / 50 % 2 == 0 { 0 } else { kernels[index].id() });
    }
    assert!(!launch(&[addresses[50] + 8])[0].is_named());
}

#[test]
fn control_characters_in_names_are_escaped() {
    let name = "a\n\x1b[2J\u{9b}\u{202e}é";
    let kernel = Gpu::new().define(name, &[Parameter::value::<u8>("x\ry")]);
    assert_eq!(kernel.name(), name);
    assert_eq!(kernel.to_string(), r"a\n\u{1b}[2J\u{9b}\u{202e}é");
    assert_eq!(kernel.read_arguments(&[7]).next().unwrap().to_string(), r"x\ry=7");
}

#[test]
fn names_are_demangled_as_llvm_cxxfilt_prints_them() {
    let gpu = Gpu::new();
    for (mangled, expected) in [
        ("_Z5scalePii.jit.9182736450", "scale(int*, int) (.jit.9182736450)"),
        ("_ZL5scalePii.intern.37b7379df0088a4a", "scale(int*, int) (.intern.37b7379df0088a4a)"),
        ("_Z3a.bi", "a.b(int)"),
        ("_Z1f1AIS_IS_IiEEEDv4_f", "f(A<A<A<int>>>, float vector[4])"),
        ("_Z1fILj1ELln2ELm3ELx4ELy5ELs6EEvv", "void f<1u, -2l, 3ul, 4ll, 5ull, (short)6>()"),
        ("_Z1fIZ4mainEUlvE_EvT_", "void f<main::'lambda'()>(main::'lambda'())"),
        ("_Z1fZ4mainEUlZ4mainEUliE0_E9_", "f(main::'lambda9'(main::'lambda0'(int)))"),
        ("_Z1fN1AUt_E", "f(A::'unnamed')"),
        // Each constraint adds different substitutions, which the parameters then refer to.
        ("_Z1aITkSt14floating_pointfEvPT_S1_", "void a<float>(float*, float*)"),
        ("_Z1bITk1ZfTk1ZiEvPT_PT0_1PS4_", "void b<float, int>(float*, int*, P, P)"),
        ("_Z1dITkN2ns2in1DEfEvPT_NS0_1SES3_", "void d<float>(float*, ns::S, float*)"),
        ("_Z1eITkSt7same_asIfEfEvPT_S2_", "void e<float>(float*, float*)"),
        ("_Z1gITkN2ns1CILi4EEEfEvPT_S3_", "void g<float>(float*, float*)"),
        ("_ZN2ns1kITkNS_1AEfEEvPT_NS_1SES3_", "void ns::k<float>(float*, ns::S, ns::S)"),
        (
            "_Z1fITkN2ns1BI1PEEfTkNS1_IPiEEiEvPT_PT0_S2_S3_S5_",
            "void f<float, int>(float*, int*, P, int*, float*)",
        ),
        ("_Z1fITtTpTyE1WEvT_IJiEE", "void f<W>(W<int>)"),
    ] {
        assert_eq!(gpu.define(mangled, &[]).name(), expected);
    }
}

#[test]
fn lambdas_template_parameters_are_demangled_as_auto() {
    let gpu = Gpu::new();
    for declarations in ["Ty", "TyTniTpTy", "TkSt8integral"] {
        let kernel = gpu.define(&format!("_Z5applyIZ4mainEUl{declarations}T_E_EviS0_"), &[]);
        assert_eq!(kernel.name(), "void apply<main::'lambda'(auto)>(int, main::'lambda'(auto))");
    }
}

#[test]
fn deep_names_are_demangled_or_stay_mangled_on_a_small_stack() {
    let test = || {
        let gpu = Gpu::new();
        let nest = |open: &str, close: &str, depth| {
            format!("_Z1f{}i{}", open.repeat(depth), close.repeat(depth))
        };
        let expected = format!("f({}int{})", "A<".repeat(150), ">".repeat(150));
        assert_eq!(gpu.define(&nest("1AI", "E", 150), &[]).name(), expected);
        // Each parameter names the one before it twice.
        let digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ".chars();
        let doubling: String = digits.map(|digit| format!("S_IS{digit}_S{digit}_E")).collect();
        let patterns = [("1AI", "E"), ("P", ""), ("A1_", ""), ("1AIXng", "EE"), ("3TkN", "Tk")];
        let names = patterns.map(|(open, close)| nest(open, close, 5000));
        for name in names.into_iter().chain([format!("_Z1f1AIiiE{doubling}")]) {
            assert_eq!(gpu.define(&name, &[]).name(), name);
        }
    };
    std::thread::Builder::new().stack_size(128 << 10).spawn(test).unwrap().join().unwrap();
}

#[test]
fn simulated_kernel_receives_its_launch_and_advances_the_clock() {
    let gpu = Gpu::new();
    let parameters = [Parameter::value::<u8>("step"), Parameter::pointer("sum")];
    let add = gpu.define("add", &parameters).takes(Duration::from_millis(3)).runs(|call| {
        let (sum, step) = (call.argument("sum"), u64::from(call.argument::<u8>("step")));
        call.write(sum, &[call.read::<u64>(sum, 1)[0] + step * call.launch().grid_size()[0]]);
    });
    let (queue, sum, done) = (gpu.queue(4), gpu.allocate(&[100u64]), gpu.signal(1));
    let wide = KernelDispatch {
        grid_size: [10, 1, 1],
        completion_signal: done,
        ..add.dispatch((2u8, sum))
    };
    queue.submit([wide]);
    gpu.run();
    assert_eq!(gpu.read::<u64>(sum, 1), [120]);
    assert_eq!(gpu.times(done).count(), 3_000_000);
}

#[test]
#[should_panic(expected = "argument 0 of scale has 4 bytes, not 8")]
fn argument_size_mismatch_panics_with_its_index() {
    Gpu::new().define("scale", &[Parameter::value::<f32>("by")]).dispatch((2.0,));
}

struct LoadLogger(Output);

impl Plugin for LoadLogger {
    const INFO: Info = Info::new("watcher", "")
        .needs(Needs::OUTPUT)
        .needs(Needs::KERNELS)
        .needs(Needs::COMPLETION);

    fn new(host: &Host) -> Result<Self> {
        let error = host.hsa_tables().err().ok_or("there are tables")?;
        writeln!(host.output(), "{error}");
        Ok(Self(host.output()))
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        Rewriter::new(|batch, out| {
            for dispatch in batch.dispatches() {
                out.forward(dispatch).on_complete(|Self(output), done| {
                    writeln!(output, "ran {}", done.kernel().unwrap());
                });
            }
        })
    }

    fn event(&mut self, event: Event<'_>) -> Result {
        match event {
            Event::CodeObjectLoaded(code) => {
                writeln!(self.0, "+{}", code.kernels().next().unwrap())
            }
            Event::CodeObjectUnloaded(code) => {
                writeln!(self.0, "-{}", code.kernels().next().unwrap())
            }
            _ => {}
        }
        Ok(())
    }
}

#[test]
fn load_events_are_delivered_and_in_flight_records_keep_kernel_names() {
    let (gpu, file) = (Gpu::new(), tempfile::NamedTempFile::new().unwrap());
    gpu.load::<LoadLogger>(&format!("out={}", file.path().display())).unwrap();
    let (queue, first) = (gpu.queue(4), gpu.define("first", &[]));
    queue.stall();
    queue.submit([first.dispatch(())]);
    first.unload();
    first.unload();
    queue.submit([gpu.define("second", &[]).dispatch(())]);
    gpu.run();
    queue.resume();
    gpu.finish();
    assert_eq!(
        std::fs::read_to_string(file).unwrap(),
        "the simulator has no HSA tables\n\
         +first\n-first\n+second\nran first\nran second\n"
    );
}
