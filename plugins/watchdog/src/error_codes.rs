//! Descriptions of ROCr's error and fault codes.

/// Describes an `hsa_status_t` that stops a queue.
pub fn describe_status(status: u32) -> String {
    let description = match status {
        0x29 => "a kernel accessed an address outside the legal range",
        0x2A => "a kernel executed an illegal instruction",
        0x2B => "a kernel accessed memory without permission",
        0x2D => "a kernel needs too many registers",
        0x1001 => "a packet has an invalid argument, such as its workgroup size",
        0x1003 => "a dispatch requests too much LDS",
        0x1008 => "the runtime is out of resources, such as scratch memory",
        0x1009 => "a packet is malformed",
        0x100D => "a dispatch has invalid dimensions",
        0x100F => "a kernel's ISA does not match the GPU",
        0x1010 => "a dispatch has an invalid kernel object",
        0x1016 => "a kernel trapped, as in a failed assertion",
        _ => return format!("HSA status {status:#x}"),
    };
    format!("{description} (HSA status {status:#x})")
}

/// Describes a mask of `hsa_amd_memory_fault_reason_t`.
pub fn describe_fault_reasons(bits: u32) -> String {
    const REASONS: [(u32, &str); 8] = [
        (0, "page not present"),
        (1, "write to a read-only page"),
        (2, "page not executable"),
        (3, "host-only page"),
        (4, "DRAM ECC error"),
        (5, "the address is imprecise"),
        (6, "SRAM ECC error"),
        (31, "GPU reset after a hang"),
    ];
    describe_bits(bits, &REASONS)
}

/// Describes a mask of `hsa_amd_hw_exception_reset_cause_t`.
pub fn describe_reset_causes(bits: u32) -> String {
    describe_bits(bits, &[(0, "GPU hang"), (1, "ECC error")])
}

fn describe_bits(bits: u32, reasons: &[(u32, &str)]) -> String {
    let set_reasons = reasons.iter().filter(|(bit, _)| bits >> bit & 1 != 0);
    let text = Vec::from_iter(set_reasons.map(|(_, reason)| *reason)).join(", ");
    if text.is_empty() { "no reason given".into() } else { text }
}
