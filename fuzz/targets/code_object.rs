//! Any bytes can be loaded as a code object or opened as a file of clones. All that they hold can
//! be read and printed, and a swap between any two of their kernels is made or declined.
//!
//! An input that starts with `_Z` or a letter is one kernel's name, a NUL and its metadata, which get a
//! valid file around them. So their lengths can change without every offset following.
#![no_main]

mod seeds;

use std::cell::RefCell;

use aqlhook::aql::KernelDispatch;
use aqlhook::sim::{self, Gpu, KernelImage, Parameter};
use aqlhook::{
    Clones, CodeFile, CodeObject, Host, Info, Kernel, Needs, Plugin, Queue, Result, Rewriter,
};
use aqlhook_test_support::clang;

/// Each kernel is read, and this many are launched.
const MAX_LAUNCHES: usize = 4;
const KERNARGS: [u8; 4096] = [0xAB; 4096];

thread_local!(static FILE: RefCell<Vec<u8>> = RefCell::default());

/// Swaps each dispatch for its clone from the file, or else for the next kernel of its own object.
struct Swapper(Clones);

impl Plugin for Swapper {
    const INFO: Info = Info::new("swapper", "").needs(Needs::KERNELS).needs(Needs::COMPLETION);

    fn new(host: &Host) -> Result<Self> {
        let clones = Clones::new(host).named("<name>_clone");
        let file = FILE.with_borrow(|bytes| CodeFile::new(host, bytes));
        Ok(Self(file.into_iter().fold(clones, Clones::in_file)))
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        let clones = self.0.clone();
        let rewriter = Rewriter::new(move |batch, out| {
            for dispatch in batch.dispatches() {
                let original = dispatch.kernel();
                let others = original.code_object().into_iter().flat_map(|code| code.kernels());
                let next = others.skip_while(|kernel| kernel != original).nth(1);
                let Some(clone) = clones.of(original).ok().or(next.as_ref()) else { continue };
                let swapped = out.swap(dispatch, clone, (1u8, 2u64));
                let swapped = swapped.or_else(|_| out.swap(dispatch, clone, &[][..] as &[&[u8]]));
                swapped.unwrap_or_else(|declined| assert_printable(declined.reason()));
            }
        });
        rewriter.with_swaps(0)
    }
}

fn assert_printable(text: &str) {
    assert!(!text.contains(char::is_control), "{text:?}");
}

fn check_kernel(kernel: &Kernel) {
    assert_printable(&kernel.to_string());
    assert!(
        kernel.arguments().iter().all(|argument| argument.range().end <= kernel.kernarg_size())
    );
    assert!(kernel.metadata().is_none() || !kernel.metadata_bytes().is_empty());
    kernel.read_arguments(&KERNARGS).for_each(|value| assert_printable(&value.to_string()));
}

fn check_file(file: Vec<u8>) {
    let gpu = Gpu::new();
    FILE.set(file.clone());
    let swapper = gpu.load::<Swapper>("").unwrap();
    let code = gpu.load_code_object(file);
    assert!(code.target().contains(code.isa()));
    let kernels = Vec::from_iter(code.kernels());
    kernels.iter().for_each(check_kernel);

    let (queue, kernarg_address) = (gpu.queue(8), gpu.allocate(&KERNARGS));
    for kernel in kernels.iter().take(MAX_LAUNCHES) {
        assert!(CodeObject::kernel(&code, kernel.mangled_name()).is_some());
        let _ = CodeObject::kernel(&code, kernel.name());
        queue.submit([KernelDispatch { kernarg_address, ..KernelDispatch::new(kernel.object()) }]);
    }
    gpu.run();
    assert_eq!((swapper.failure(), queue.fault()), (None, None));
    assert_eq!(queue.received().len(), kernels.len().min(MAX_LAUNCHES));
    code.unload();
    gpu.finish();
}

fn wrap_in_code_object(input: &[u8]) -> Vec<u8> {
    let mut parts = input.splitn(2, |&byte| byte == 0);
    let name = String::from_utf8_lossy(parts.next().unwrap_or_default()).into();
    let (mut descriptor, metadata) = ([0; 64], parts.next().unwrap_or_default().into());
    descriptor[8..12].copy_from_slice(&(KERNARGS.len() as u32).to_le_bytes());
    sim::code_object_of(
        "amdgcn-amd-amdhsa--gfx90a",
        5,
        [&KernelImage { name, descriptor, metadata }],
    )
}

fn create_bundle(part: &[u8]) -> Vec<u8> {
    let (magic, name) = (b"__CLANG_OFFLOAD_BUNDLE__", b"hipv4-amdgcn-amd-amdhsa--gfx90a");
    let numbers =
        [1, magic.len() + 32 + name.len(), part.len(), name.len()].map(usize::to_le_bytes);
    [magic, numbers.as_flattened(), name, part].concat()
}

fn write_seeds() {
    let clone = [Parameter::pointer("out"), Parameter::value::<u8>("a"), Parameter::pointer("b")];
    let pair = sim::code_object([("k", &clone[..1]), ("k_clone", &clone[..])]);
    let mut files = vec![create_bundle(&pair), pair];
    for (source, version, flags) in [
        ("clones.cl", 4, &["-s"][..]),
        ("clones.cl", 5, &["-s", "-mllvm", "-amdgpu-kernarg-preload-count=16"]),
        ("counter.cl", 5, &["-DCLONE", "-DSHARED", "-Wl,-z,undefs", "-cl-std=CL2.0"]),
        ("saxpy.cl", 6, &["-cl-kernel-arg-info"]),
        ("templates.hip", 5, &[]),
    ] {
        files.push(clang::compile(&[source], "gfx90a", version, flags));
    }
    let bare =
        |kernel: Kernel| [kernel.mangled_name().as_bytes(), kernel.metadata_bytes()].join(&0);
    let codes = files.iter().map(|file| Gpu::new().load_code_object(file.clone()));
    let kernels = Vec::from_iter(codes.filter_map(|code| code.kernels().next().map(bare)));
    seeds::write_seeds(files.into_iter().chain(kernels));
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| {
    let is_bare = matches!(input, [b'_', b'Z', ..] | [b'a'..=b'z', ..]);
    check_file(if is_bare { wrap_in_code_object(input) } else { input.into() });
});
