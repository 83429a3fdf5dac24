//! Intact and corrupt code objects compiled by clang.

use aqlhook::sim::Gpu;
use aqlhook::{AddressSpace, ArgumentKind, CodeSource, Kernel};
use aqlhook_test_support::clang::compile;
use aqlhook_test_support::requires;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

fn format_arguments(kernel: &Kernel, kernargs: &[u8]) -> String {
    let explicit = kernel.read_arguments(kernargs).filter(|value| !value.is_hidden());
    explicit.map(|value| value.to_string()).collect::<Vec<_>>().join(" ")
}

#[requires(clang)]
#[test]
fn names_descriptors_and_arguments_are_read_from_each_version() {
    for (isa, version) in
        ["gfx90a", "gfx942"].into_iter().flat_map(|isa| [4, 5, 6].map(|v| (isa, v)))
    {
        let bytes = compile(&["saxpy.cl"], isa, version, &["-cl-kernel-arg-info"]);
        let gpu = Gpu::new();
        let code = gpu.load_code_object(bytes.clone());
        assert_eq!((code.isa(), code.version(), code.bytes()), (isa, version, &bytes[..]));
        assert_eq!(code.target(), format!("amdgcn-amd-amdhsa--{isa}"));
        assert!(
            matches!(code.source(), Some(CodeSource::Memory { size, .. }) if size == bytes.len() as u64)
        );
        assert_eq!(
            Vec::from_iter(code.kernels().map(|kernel| kernel.to_string())),
            ["saxpy", "mixed", "f"]
        );
        assert!(code.kernels().all(|kernel| code.load_range().contains(&kernel.object())));

        let saxpy = code.kernel("saxpy.kd");
        let metadata = saxpy.metadata().unwrap();
        assert_eq!(metadata.required_workgroup_size(), Some([64, 2, 1]));
        assert_eq!((metadata.max_workgroup_size(), metadata.wavefront_size()), (128, 64));
        assert!(metadata.vgpr_count() > 0 && metadata.sgpr_count() > 0);
        assert_eq!(saxpy.kernarg_size(), if version == 4 { 32 + 56 } else { 32 + 256 });
        let [_, x, y, _, hidden, ..] = saxpy.arguments() else { panic!("too few arguments") };
        assert_eq!(
            (x.type_name(), x.range(), x.kind()),
            (Some("float*"), 8..16, ArgumentKind::GlobalBuffer)
        );
        assert!(x.is_read_only() && !y.is_read_only() && hidden.is_hidden());
        let first_hidden =
            if version == 4 { "hidden_global_offset_x" } else { "hidden_block_count_x" };
        assert_eq!((hidden.value_kind(), hidden.offset()), (first_hidden, 32));

        let dispatch = saxpy.dispatch((1.5f32, 0xa000u64, 0xb000u64, -7));
        let kernargs = gpu.read(dispatch.kernarg_address, saxpy.kernarg_size());
        assert_eq!(format_arguments(&saxpy, &kernargs), "a=1.5 x=0xa000 y=0xb000 count=-7");
        assert_eq!(format_arguments(&saxpy, &kernargs[..20]), "a=1.5 x=0xa000");
        let a = saxpy.read_arguments(&kernargs).next().unwrap();
        assert_eq!((a.get::<f32>(), a.get::<u64>()), (Some(1.5), None));

        let mixed = code.kernel("mixed");
        assert_eq!(mixed.descriptor().unwrap().group_segment_fixed_size, 128);
        let spaces = Vec::from_iter(
            mixed.arguments().iter().take(4).map(|argument| argument.address_space()),
        );
        assert_eq!(spaces, [None, None, Some(AddressSpace::Local), Some(AddressSpace::Constant)]);
        let dispatch = mixed.dispatch((-2i8, [1, 2, 255], 16, 0xc0u64, u64::MAX));
        assert_eq!(
            format_arguments(&mixed, &gpu.read(dispatch.kernarg_address, mixed.kernarg_size())),
            "small=-2 span={01000000 02000000 ff000000} shared=0x10 table=0xc0 big=18446744073709551615"
        );
    }
}

#[requires(clang)]
#[test]
fn stripped_hip_kernel_gets_argument_types_from_its_mangled_name() {
    let bytes = compile(&["templates.hip"], "gfx942", 5, &["-Xoffload-linker", "-s"]);
    let name = "void demo::fill<double, 4>(double*, demo::Pair<double, int>, double, unsigned int)";
    let gpu = Gpu::new();
    let code = gpu.load_code_object(bytes);
    assert_eq!(code.kernels().next().unwrap().name(), name);
    let fill = code.kernel(name);
    assert_eq!(*code.kernel(fill.mangled_name()), *fill);
    assert_eq!(fill.arguments()[1].type_name(), Some("demo::Pair<double, int>"));
    let dispatch = fill.dispatch((0x40u64, [0u64; 2], 0.25, u32::MAX));
    assert_eq!(
        format_arguments(&fill, &gpu.read(dispatch.kernarg_address, fill.kernarg_size())),
        "0x40 {00000000 00000000 00000000 00000000} 0.25 4294967295"
    );
}

#[requires(clang)]
#[test]
fn corrupt_code_object_yields_only_in_bounds_arguments() {
    let intact = compile(&["saxpy.cl"], "gfx90a", 5, &["-cl-kernel-arg-info"]);
    let byte = prop_oneof![any::<u8>(), Just(0), Just(0xff), 0xc4..=0xdfu8];
    let edits = prop::collection::vec((0..intact.len(), byte), 1..12);
    let length = prop_oneof![9 => Just(intact.len()), 1 => 0..intact.len()];
    let (rng_seed, outcomes) = (RngSeed::Fixed(1), std::cell::Cell::new([0; 3]));
    let config = Config { cases: 1500, rng_seed, failure_persistence: None, ..Config::default() };
    let result = TestRunner::new(config).run(&(edits, length), |(edits, length)| {
        let mut bytes = intact.clone();
        edits.into_iter().for_each(|(offset, byte)| bytes[offset] = byte);
        let code = Gpu::new().load_code_object(&bytes[..length]);
        prop_assert!(code.target().contains(code.isa()));
        let mut counts = outcomes.get();
        counts[0] += usize::from(code.kernel_count() == 0);
        for kernel in code.kernels() {
            counts[1 + usize::from(kernel.metadata().is_some())] += 1;
            prop_assert!(
                kernel
                    .arguments()
                    .iter()
                    .all(|argument| argument.range().end <= kernel.kernarg_size())
            );
            let line = format!("{kernel} {}", format_arguments(&kernel, &[0xab; 512]));
            prop_assert!(!line.contains(char::is_control));
        }
        outcomes.set(counts);
        Ok(())
    });
    result.unwrap();
    assert!(outcomes.get().iter().all(|&count| count > 100), "{outcomes:?}");
}
