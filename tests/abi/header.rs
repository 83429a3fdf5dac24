//! `include/aqlhook.h`: its generated part, its layout, and the compilers that it supports.

use std::fmt::Write as _;
use std::fs;
use std::mem::offset_of;

use aqlhook::abi::*;
use aqlhook::aql::*;
use aqlhook_test_support::c_plugins::{assert_command_succeeds, create_compiler};
use aqlhook_test_support::get_workspace_root;
use aqlhook_test_support::headers;
use aqlhook_test_support::requires;
use cbindgen::{Builder, Config, DocumentationStyle, Language, Style};

const HEADER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/include/aqlhook.h");

/// cbindgen cannot parse types that a macro defines. These are their C equivalents.
const OPAQUE: [(&str, &str); 10] = [
    ("HsaQueue", "struct hsa_queue_s"),
    ("Signal", "uint64_t"),
    ("Header", "uint16_t"),
    ("VendorFormat", "uint8_t"),
    ("Condition", "uint32_t"),
    ("PgmRsrc1", "uint32_t"),
    ("PgmRsrc2", "uint32_t"),
    ("PgmRsrc3", "uint32_t"),
    ("CodeProperties", "uint16_t"),
    ("KernargPreload", "uint16_t"),
];

/// Exported explicitly, because no function table refers to them.
const PLAIN_DATA: [&str; 7] = [
    "KernelDispatch",
    "ExtendedDispatch",
    "AgentDispatch",
    "Barrier",
    "BarrierValue",
    "Pm4IndirectBuffer",
    "KernelDescriptor",
];

fn get_c_name(rust: &str) -> String {
    if !rust.contains(char::is_lowercase) {
        return format!("AQLHOOK_{rust}");
    }
    let words =
        aqlhook::Regex::new("[A-Z]").unwrap().replace_all(rust.trim_start_matches("Raw"), "_$0");
    format!("aqlhook{}", words.to_lowercase())
}

fn find_struct_names(text: &str) -> Vec<&str> {
    text.lines()
        .filter_map(|line| line.strip_prefix("typedef struct ")?.strip_suffix(" {"))
        .collect()
}

fn generate_packet_constants() -> String {
    let mut text = String::new();
    let mut define =
        |name: String, value: u32| writeln!(text, "#define AQLHOOK_{name} {value:#x}").unwrap();
    type NameOf = fn(u8) -> String;
    let names: [(&str, NameOf); 3] = [
        ("PACKET", |value| format!("{:?}", PacketType(value))),
        ("FORMAT", |value| format!("{:?}", VendorFormat(value))),
        ("CONDITION", |value| format!("{:?}", Condition(value.into()))),
    ];
    for (prefix, name) in names {
        // A value without a name is shown as a number in brackets.
        for value in (0..=u8::MAX).filter(|&value| !name(value).contains('(')) {
            define(format!("{prefix}_{}", name(value)), value.into());
        }
    }
    for (name, header) in [
        ("BARRIER", Header::new().with_barrier(true)),
        ("ACQUIRE_AGENT", Header::new().with_acquire(FenceScope::Agent)),
        ("ACQUIRE_SYSTEM", Header::new().with_acquire(FenceScope::System)),
        ("RELEASE_AGENT", Header::new().with_release(FenceScope::Agent)),
        ("RELEASE_SYSTEM", Header::new().with_release(FenceScope::System)),
    ] {
        define(format!("HEADER_{name}"), header.into_bits().into());
    }
    text
}

fn generate_declarations() -> String {
    let mut config = Config::default();
    (config.language, config.style) = (Language::C, Style::Both);
    config.documentation_style = DocumentationStyle::C99;
    (config.no_includes, config.usize_is_size_t, config.tab_width) = (true, true, 4);
    config.export.include = PLAIN_DATA.map(String::from).into();
    config.export.include.extend(["RawPlugin".into(), "NegotiateFn".into()]);
    config.export.exclude = OPAQUE.map(|(rust, _)| rust.into()).into();

    let source = get_workspace_root().join("crates/abi/src");
    let mut files: Vec<_> =
        fs::read_dir(source.join("plugin")).unwrap().map(|file| file.unwrap().path()).collect();
    files.retain(|file| !file.ends_with("mod.rs"));
    files.sort();
    let item = aqlhook::Regex::new(r"(?m)^pub (?:struct|type|const) (\w+)").unwrap();
    let rust: String = files.iter().map(|file| fs::read_to_string(file).unwrap()).collect();
    let names = item.captures_iter(&rust).map(|found| found.extract::<1>().1[0]);
    config.export.rename = names
        .chain(PLAIN_DATA)
        .chain(["Packet"])
        .map(|name| (name.into(), get_c_name(name)))
        .collect();
    config.export.rename.extend(OPAQUE.map(|(rust, c)| (rust.into(), c.into())));
    files.extend(
        ["dispatch", "barrier", "vendor", "descriptor"]
            .map(|name| source.join(format!("aql/{name}.rs"))),
    );

    let mut bytes = Vec::new();
    let builder = files.iter().fold(Builder::new().with_config(config), Builder::with_src);
    builder.generate().unwrap().write(&mut bytes);

    let items = String::from_utf8(bytes).unwrap();
    // Tables name structs that come later.
    let declarations: String =
        find_struct_names(&items).iter().map(|name| format!("struct {name};\n")).collect();
    let mut text = format!("\n{declarations}\n{}\n{}\n", generate_packet_constants(), items.trim());
    // The comments were written for Rust.
    for (pattern, replacement) in [
        (r"\[`PacketType::(\w+)`\](\(.*?\))?", "`AQLHOOK_PACKET_$1`"),
        (r"\[`VendorFormat::(\w+)`\]", "`AQLHOOK_FORMAT_$1`"),
        (r"`((NEEDS|EVENT|OPTION|ARGUMENT|ADDRESS_SPACE|INTERFACE|OPENCL)_\w*)`", "`AQLHOOK_$1`"),
    ] {
        text = aqlhook::Regex::new(pattern).unwrap().replace_all(&text, replacement).into();
    }
    text + "\n"
}

#[test]
fn generated_section_is_up_to_date() {
    let header = fs::read_to_string(HEADER).unwrap();
    let marker = header.find("/* BEGIN GENERATED").unwrap();
    let start = marker + header[marker..].find('\n').unwrap() + 1;
    let mut regenerated = header.clone();
    regenerated
        .replace_range(start..header.find("/* END GENERATED").unwrap(), &generate_declarations());
    if std::env::var_os("AQLHOOK_REGENERATE").is_some() {
        return fs::write(HEADER, regenerated).unwrap();
    }
    assert!(
        header == regenerated,
        "crates/abi has changed; run `AQLHOOK_REGENERATE=1 cargo test --test abi generated`"
    );
}

#[test]
fn sizes_and_offsets_match_rust() {
    let (mut assertions, mut checked) = (headers::Assertions::default(), Vec::new());
    macro_rules! layouts {
        ($($type:ident: $($field:ident)*;)*) => {$(
            let name = get_c_name(stringify!($type));
            assertions.equal(&format!("sizeof({name})"), size_of::<$type>());
            assertions.equal(&format!("alignof({name})"), align_of::<$type>());
            $(assertions.equal(&format!("offsetof({name}, {})", stringify!($field)), offset_of!($type, $field));)*
            checked.push(name);
        )*};
    }
    layouts! {
        Packet: ;
        RawPlacement: queue packet_id;
        RawBuffer: bytes size;
        RawCompletion: size packet note queue packet_id start end buffers buffer_count;
        RawGate: open;
        RawAgent: size index node handle name product compute_units wavefront_size
            max_workgroup_size max_group_segment_size;
        RawQueue: size id slots handle agent;
        RawEvent: size kind code time queue agent code_object address packet_id bytes opencl;
        RawOpenclCall: id name start command_queue kernel thread;
        RawOpenclObject: id handle kind;
        RawOpenclEvent: size call object status command_type program name argument value;
        RawValue: text number;
        QueueIndices: read write;
        RawHost: table;
        HostTable: size retain release option option_matches write format_packet format_argument
            warn count_finding tick_every now agent gpu_ticks_to_time read_memory output_path
            hsa_tables
            queue_indices signal_value peek_memory code_object_at is_paused
            open_code load_kernel find_clone has_opencl_calls opencl_call;
        RawBytes: bytes size;
        RawCodeFile: id;
        RawFound: kernel reason;
        RawSwap: size clone values value_count probe_size probe_is_shared probe declined;
        RawSideKernel: size kernel values value_count grid_size workgroup_size dynamic_lds_size;
        RawHsaTables: size real next detour;
        RawKernel: size table id name name_length mangled_name mangled_name_length object descriptor
            code_object kernarg_size;
        KernelTable: size retain release metadata printable_name;
        RawKernelMetadata: size arguments argument_count kernarg_alignment max_workgroup_size
            required_workgroup_size wavefront_size sgpr_count vgpr_count agpr_count sgpr_spill_count
            vgpr_spill_count;
        RawArgument: name type_name value_kind offset length kind address_space is_read_only;
        RawCodeObject: size table id agent executable load_base load_size load_delta uri uri_path
            uri_offset uri_size uri_process version;
        CodeObjectTable: size retain release bytes target kernel_count kernel find_kernel;
        RawOption: name kind about default_value;
        RawReply: write;
        RawPlugin: size interface_version name about needs options option_count commands create
            rewrite create_rewriter event tick command finish destroy default_output;
        Note: index time kernel writer thread kernarg_size markers completions;
        RawBatch: size packets notes count;
        RawRewriter: state rewrite destroy buffer_bytes_per_packet;
        RawEmitter: table;
        EmitterTable: size insert_before insert_after replace marker flush on_complete gate buffer
            swap side_kernel;
        KernelDispatch: header setup workgroup_size reserved0 grid_size private_segment_size
            group_segment_size kernel_object kernarg_address reserved2 completion_signal;
        ExtendedDispatch: header format setup workgroup_size reserved0 cluster_count_x
            cluster_count_y cluster_count_z cluster_size performance_hint private_segment_size
            group_segment_size kernel_object kernarg_address dependency_signal completion_signal;
        AgentDispatch: header function reserved0 return_address arguments reserved2
            completion_signal;
        Barrier: header reserved0 reserved1 dependencies reserved2 completion_signal;
        BarrierValue: header format reserved0 signal value mask condition reserved1
            completion_signal;
        Pm4IndirectBuffer: header format reserved0 jump words_remaining reserved1 completion_signal;
        KernelDescriptor: group_segment_fixed_size private_segment_fixed_size kernarg_size reserved0
            kernel_code_entry_byte_offset reserved1 compute_pgm_rsrc3 compute_pgm_rsrc1
            compute_pgm_rsrc2 kernel_code_properties kernarg_preload reserved3;
    }
    assertions.check(&get_workspace_root().join("include"), &["aqlhook.h"]);

    let header = fs::read_to_string(HEADER).unwrap();
    for name in find_struct_names(&header) {
        assert!(checked.contains(&name.into()), "{name} is not checked");
    }
}

#[requires(clang)]
#[test]
fn plugins_compile_without_a_warning() {
    for (language, compilers, standards, example) in [
        ("c", ["gcc", "clang-19"], ["-std=c99", "-std=c11"], "examples/count.c"),
        ("c++", ["g++", "clang++-19"], ["-std=c++17", "-std=c++20"], "examples/grids.cpp"),
    ] {
        for name in compilers {
            for standard in standards {
                let strict = [
                    standard,
                    "-fsyntax-only",
                    "-Wshadow",
                    "-Wconversion",
                    "-Wcast-qual",
                    "-Wundef",
                ];
                assert_command_succeeds(create_compiler(name).args(strict).args([
                    "-include",
                    HEADER,
                    "-x",
                    language,
                    "/dev/null",
                ]));
                assert_command_succeeds(
                    create_compiler(name).args(strict).args(["-Wno-unused-parameter", example]),
                );
            }
        }
    }
}

#[requires(rocm)]
#[test]
fn header_is_compatible_with_the_hsa_headers() {
    for directory in headers::get_hsa_header_directories() {
        let mut assertions = headers::Assertions::default();
        assertions.equal("std::is_same<decltype(aqlhook_queue::handle), hsa_queue_t *>::value", 1);
        assertions
            .equal("AQLHOOK_HEADER_RELEASE_SYSTEM >> HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE", 2);
        assertions.check(&directory, &["hsa.h", HEADER, "hsa_ext_amd.h", "hsa_api_trace.h"]);
        let mut c_compiler = create_compiler("cc");
        c_compiler
            .args(["-w", "-fsyntax-only", "-include", HEADER, "-include"])
            .arg(directory.join("hsa.h"));
        assert_command_succeeds(c_compiler.arg("examples/count.c"));
    }
}
