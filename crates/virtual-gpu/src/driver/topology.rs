//! The KFD topology directory in sysfs, generated on each read. Node 0 is the CPU; the GPUs follow.

use aqlhook::host::virtual_gpu::Architecture;

use super::Driver;
use super::memory::{PAGE_BYTES, VRAM_BYTES};

/// The directory from which ROCr enumerates GPUs.
pub const TOPOLOGY_PATH: &str = "/sys/devices/virtual/kfd/kfd/topology/";

const FIRST_GPU_ID: u32 = 0xA100;
const FIRST_RENDER_MINOR: usize = 128;
/// Doorbells are 64-bit stores. With no other capability, ROCr asks for neither shared virtual
/// memory nor a debugger, and takes queue errors from the queue's own signal.
const DOORBELL_TYPE_2: u64 = 2 << 12;

/// Returns the `gpu_id` that identifies a GPU in ioctls.
pub(super) fn get_gpu_id(gpu_index: usize) -> u32 {
    FIRST_GPU_ID + gpu_index as u32
}

impl Driver {
    pub(super) fn find_gpu_index(&self, gpu_id: u32) -> Result<usize, super::Errno> {
        (0..self.options.gpu_count)
            .find(|&gpu_index| get_gpu_id(gpu_index) == gpu_id)
            .ok_or(libc::EINVAL)
    }

    /// Whether `/dev/dri/renderD{minor}` is one of the GPUs.
    pub fn has_render_node(&self, minor: usize) -> bool {
        minor
            .checked_sub(FIRST_RENDER_MINOR)
            .is_some_and(|gpu_index| gpu_index < self.options.gpu_count)
    }

    /// The number of entries in the directory `nodes`.
    pub fn node_count(&self) -> usize {
        1 + self.options.gpu_count
    }

    /// Returns the contents of the file at `path`, relative to [`TOPOLOGY_PATH`].
    pub fn read_topology_file(&self, path: &str) -> Option<String> {
        let parts: Vec<&str> = path.split('/').filter(|part| !part.is_empty()).collect();
        let (node, file) = match parts[..] {
            ["generation_id"] => return Some("1\n".into()),
            ["system_properties"] => return Some(format_properties(&[("platform_id", 0)])),
            ["nodes", node, ref file @ ..] => (node.parse().ok()?, file),
            _ => return None,
        };
        match node {
            0 => self.read_cpu_node_file(file),
            node if node < self.node_count() => self.read_gpu_node_file(node - 1, file),
            _ => None,
        }
    }

    fn read_cpu_node_file(&self, file: &[&str]) -> Option<String> {
        // SAFETY: `sysconf` has no preconditions.
        let read_sysconf = |name| unsafe { libc::sysconf(name) } as u64;
        Some(match *file {
            ["gpu_id"] => "0\n".into(),
            ["properties"] => format_properties(&[
                ("cpu_cores_count", read_sysconf(libc::_SC_NPROCESSORS_ONLN)),
                ("mem_banks_count", 1),
                ("io_links_count", self.options.gpu_count as u64),
                ("max_engine_clk_ccompute", 3000),
            ]),
            ["mem_banks", "0", "properties"] => {
                format_memory_bank(0, read_sysconf(libc::_SC_PHYS_PAGES) * PAGE_BYTES)
            }
            ["io_links", gpu_index, "properties"] => format_pcie_link(
                0,
                1 + gpu_index
                    .parse::<usize>()
                    .ok()
                    .filter(|&gpu_index| gpu_index < self.options.gpu_count)?,
            ),
            _ => return None,
        })
    }

    fn read_gpu_node_file(&self, gpu_index: usize, file: &[&str]) -> Option<String> {
        let first_simd = (1 << 31) + 0x1000 * (gpu_index as u64 + 1);
        let format_cache = |level, kibibytes| {
            // `HSA_CACHE_TYPE_DATA | HSA_CACHE_TYPE_HSACU`.
            let cache_type = ("type", 1 | 8);
            let (processor_id, line_size) =
                (("processor_id_low", first_simd), ("cache_line_size", 128));
            format_properties(&[
                processor_id,
                ("level", level),
                ("size", kibibytes),
                line_size,
                cache_type,
            ])
        };
        let (device_id, target) = match self.options.architecture {
            Architecture::Gfx90a => (0x740F, 9_00_10),
            Architecture::Gfx942 => (0x74A1, 9_04_02),
        };
        Some(match *file {
            ["gpu_id"] => format!("{}\n", get_gpu_id(gpu_index)),
            ["properties"] => format_properties(&[
                ("vendor_id", 0x1002),
                ("device_id", device_id),
                ("gfx_target_version", target),
                ("unique_id", get_gpu_id(gpu_index).into()),
                ("location_id", (gpu_index as u64 + 1) << 8),
                ("drm_render_minor", (FIRST_RENDER_MINOR + gpu_index) as u64),
                ("capability", DOORBELL_TYPE_2),
                ("fw_version", 78),
                ("sdma_fw_version", 8),
                ("mem_banks_count", 1),
                ("caches_count", 2),
                ("io_links_count", 1),
                ("num_xcc", 1),
                ("array_count", 1),
                ("simd_arrays_per_engine", 1),
                ("cu_per_simd_array", 8),
                ("simd_per_cu", 4),
                ("simd_count", 8 * 4),
                ("simd_id_base", first_simd),
                ("max_waves_per_simd", 8),
                ("wave_front_size", 64),
                ("max_slots_scratch_cu", 32),
                ("lds_size_in_kb", 64),
                ("num_gws", 64),
                ("num_cp_queues", 24),
                ("num_sdma_engines", 2),
                ("num_sdma_queues_per_engine", 8),
                ("max_engine_clk_fcompute", 1700),
            ]),
            // Heap type 1 is host-accessible VRAM.
            ["mem_banks", "0", "properties"] => format_memory_bank(1, VRAM_BYTES),
            ["caches", "0", "properties"] => format_cache(1, 16),
            ["caches", "1", "properties"] => format_cache(2, 8 << 10),
            ["io_links", "0", "properties"] => format_pcie_link(1 + gpu_index, 0),
            _ => return None,
        })
    }
}

fn format_memory_bank(heap_type: u64, bytes: u64) -> String {
    format_properties(&[
        ("heap_type", heap_type),
        ("size_in_bytes", bytes),
        ("width", 1024),
        ("mem_clk_max", 1600),
    ])
}

/// Formats a PCIe link that is enabled and supports atomics.
fn format_pcie_link(from: usize, to: usize) -> String {
    let (from, to) = (("node_from", from as u64), ("node_to", to as u64));
    format_properties(&[
        ("type", 2),
        from,
        to,
        ("weight", 20),
        ("max_bandwidth", 32_000),
        ("flags", 1),
    ])
}

/// ROCr reads an omitted property as 0.
fn format_properties(properties: &[(&str, u64)]) -> String {
    properties.iter().map(|(name, value)| format!("{name} {value}\n")).collect()
}
