//! KVM's entries, exits and shadow pages on x86. Guest addresses are named from the paired guest's
//! file. Other processors have events of the same names with other fields, which their formats print.

use foldhash::HashMap;

use crate::format::event::Format;
use crate::format::print::PrintProgram;
use crate::format::print::out::{Out, Snippet};
use crate::report::body::{Body, PrintState, body};
use crate::report::names::MachineNames;
use crate::report::plugins::NumberField;
use crate::timeline::Event;

/// trace-cmd's names, which are not all the kernel's. A number restarts the count.
const VMX_REASONS: &str = "EXCEPTION_NMI EXTERNAL_INTERRUPT TRIPLE_FAULT 7 PENDING_INTERRUPT \
    NMI_WINDOW TASK_SWITCH CPUID 12 HLT INVD INVLPG RDPMC RDTSC 18 VMCALL VMCLEAR VMLAUNCH VMPTRLD \
    VMPTRST VMREAD VMRESUME VMWRITE VMOFF VMON CR_ACCESS DR_ACCESS IO_INSTRUCTION MSR_READ \
    MSR_WRITE 36 MWAIT_INSTRUCTION 39 MONITOR_INSTRUCTION PAUSE_INSTRUCTION MCE_DURING_VMENTRY \
    43 TPR_BELOW_THRESHOLD APIC_ACCESS EOI_INDUCED 48 EPT_VIOLATION EPT_MISCONFIG INVEPT \
    52 PREEMPTION_TIMER 54 WBINVD XSETBV APIC_WRITE 58 INVPCID 62 PML_FULL XSAVES XRSTORS";
const SVM_REASONS: &str = "READ_CR0 3 READ_CR3 READ_CR4 8 READ_CR8 16 WRITE_CR0 19 WRITE_CR3 \
    WRITE_CR4 24 WRITE_CR8 32 READ_DR0 READ_DR1 READ_DR2 READ_DR3 READ_DR4 READ_DR5 READ_DR6 \
    READ_DR7 48 WRITE_DR0 WRITE_DR1 WRITE_DR2 WRITE_DR3 WRITE_DR4 WRITE_DR5 WRITE_DR6 WRITE_DR7 \
    64 EXCP_DE EXCP_DB 67 EXCP_BP EXCP_OF EXCP_BR EXCP_UD EXCP_NM EXCP_DF 74 EXCP_TS EXCP_NP \
    EXCP_SS EXCP_GP EXCP_PF 80 EXCP_MF EXCP_AC EXCP_MC EXCP_XF 96 INTR NMI SMI INIT VINTR \
    CR0_SEL_WRITE IDTR_READ GDTR_READ LDTR_READ TR_READ IDTR_WRITE GDTR_WRITE LDTR_WRITE TR_WRITE \
    RDTSC RDPMC PUSHF POPF CPUID RSM IRET SWINT INVD PAUSE HLT INVLPG INVLPGA IOIO MSR TASK_SWITCH \
    FERR_FREEZE SHUTDOWN VMRUN VMMCALL VMLOAD VMSAVE STGI CLGI SKINIT RDTSCP ICEBP WBINVD MONITOR \
    MWAIT MWAIT_COND XSETBV 1024 NPF AVIC_INCOMPLETE_IPI AVIC_UNACCELERATED_ACCESS 4294967295 ERR";

/// The bit of a shadow page's role that says that the guest's entries have 8 bytes. Newer kernels
/// have it the other way round.
const WIDE_ENTRIES: u32 = 4;

/// `reason NAME`
struct ReasonWriter {
    code: NumberField,
    isa: Option<NumberField>,
    /// By the `isa` in the high half and the code in the low.
    names: HashMap<u64, Snippet>,
    /// The kernel's own text, for all other reasons.
    others: Option<PrintProgram>,
}

impl ReasonWriter {
    fn of(format: &Format, field: &str, kernel: &MachineNames<'_>) -> Option<Self> {
        let mut names = HashMap::default();
        for (isa, prefix, list) in [(1, "", VMX_REASONS), (2, "EXIT_", SVM_REASONS)] {
            let mut code: u64 = 0;
            for word in list.split(' ') {
                code = word.parse().unwrap_or_else(|_| {
                    names.insert(isa << 32 | code, Snippet::new(format!("reason {prefix}{word}")));
                    code + 1
                });
            }
        }
        let code = NumberField::of(format, field)?;
        let others = PrintProgram::names_of(format, field, kernel);
        Some(Self { code, isa: NumberField::of(format, "isa"), names, others })
    }

    #[inline]
    fn write(&self, shared: &PrintState<'_>, event: &Event<'_>, out: &mut Vec<u8>) {
        let (isa, code) = (self.isa.map_or(1, |isa| isa.get(event)), self.code.get(event));
        if let Some(name) = self.names.get(&(isa << 32 | code)).filter(|_| code >> 32 == 0) {
            return out.put_snippet(name);
        }
        out.put("reason ");
        let start = out.len();
        if let Some(program) = &self.others {
            program.run(event.payload(), shared.of(event), out);
        }
        // Where the kernel has no name for some of the bits, its name for the rest may be chance.
        let mut words = out[start..].split(|&byte| byte == b' ');
        if words.any(|word| word.is_empty() || word.starts_with(b"0x")) {
            out.truncate(start);
            out.put_address(code);
        }
    }
}

/// Appends the guest's symbol, if the event's task runs a vCPU of a paired guest.
#[inline]
fn put_guest_symbol(address: u64, shared: &PrintState<'_>, event: &Event<'_>, out: &mut Vec<u8>) {
    let mut guests = shared.recording.guests_of(event.machine_id());
    let guest = guests.find(|(_, guest)| guest.vcpus().iter().any(|vcpu| vcpu.1 == event.pid()));
    if let Some(symbol) = guest.and_then(|(guest, _)| shared.names[guest].find(address)) {
        out.push(b' ');
        out.put_symbol(address, Some(symbol), symbol.offset != 0);
    }
}

#[inline]
fn put_rip(address: u64, shared: &PrintState<'_>, event: &Event<'_>, out: &mut Vec<u8>) {
    out.put(" rip 0x");
    out.put_hex(address, 1);
    put_guest_symbol(address, shared, event, out);
}

pub(in crate::report) fn entry<'a>(format: &Format) -> Option<Body<'a>> {
    let [vcpu, rip] = NumberField::all(format, ["vcpu_id", "rip"])?;
    Some(body(move |shared, event, out| {
        out.put(" vcpu ");
        out.put_unsigned(vcpu.get(event));
        put_rip(rip.get(event), shared, event, out);
    }))
}

pub(in crate::report) fn exit<'a>(format: &Format, names: &MachineNames<'a>) -> Option<Body<'a>> {
    let (rip, info) =
        (NumberField::of(format, "guest_rip")?, NumberField::all(format, ["info1", "info2"]));
    let reason = ReasonWriter::of(format, "exit_reason", names)?;
    Some(body(move |shared, event, out| {
        reason.write(shared, event, out);
        put_rip(rip.get(event), shared, event, out);
        if let Some([first, second]) = info {
            out.put(" info ");
            out.put_hex(first.get(event), 1);
            out.push(b' ');
            out.put_hex(second.get(event), 1);
        }
    }))
}

pub(in crate::report) fn instruction(format: &Format) -> Option<Body<'_>> {
    let [base, rip, length, failed] = NumberField::all(format, ["csbase", "rip", "len", "failed"])?;
    let code = format.field("insn")?;
    Some(body(move |shared, event, out| {
        out.put_hex(base.get(event), 1);
        out.push(b':');
        out.put_hex(rip.get(event), 1);
        put_guest_symbol(rip.get(event), shared, event, out);
        out.put(": ");
        let code = code.bytes(event.payload()).unwrap_or_default();
        out.put_hex_bytes(&code[..code.len().min(length.get(event) as usize)], " ");
        out.put_block(b" FAIL", if failed.get(event) != 0 { 5 } else { 0 });
    }))
}

pub(in crate::report) fn nested_exit<'a>(
    format: &Format,
    names: &MachineNames<'a>,
    with_rip: bool,
) -> Option<Body<'a>> {
    const LABELS: [&str; 4] = [" info1 ", " info2 ", " int_info ", " int_info_err "];
    let fields = ["exit_info1", "exit_info2", "exit_int_info", "exit_int_info_err"];
    let fields = NumberField::all(format, fields)?;
    let rip = if with_rip { Some(NumberField::of(format, "rip")?) } else { None };
    let reason = ReasonWriter::of(format, "exit_code", names)?;
    Some(body(move |shared, event, out| {
        if let Some(rip) = rip {
            out.put(" rip ");
            out.put_hex(rip.get(event), 1);
            put_guest_symbol(rip.get(event), shared, event, out);
        }
        reason.write(shared, event, out);
        for (label, field) in LABELS.iter().zip(fields) {
            out.put(label);
            out.put_hex(field.get(event), 1);
        }
    }))
}

pub(in crate::report) fn shadow_page<'a>(format: &Format) -> Option<Body<'a>> {
    let [role, roots, unsync] = NumberField::all(format, ["role", "root_count", "unsync"])?;
    // No file holds the layout of the role's bits, but the format's code names some of them.
    let mentions = |text: &str| format.print_fmt.contains(text);
    let turned_bits = if mentions("role.has_4_byte_gpte") {
        1 << WIDE_ENTRIES
    } else if mentions("role.gpte_is_8_bytes") {
        0
    } else {
        return None;
    };
    // Its names for the access rights have three letters for as long as those have three bits.
    if !mentions("\"wux\"") {
        return None;
    }
    let found = NumberField::all(format, ["created", "gfn"]);
    Some(body(move |_, event, out| {
        if let Some([created, frame]) = found {
            out.put(if created.get(event) != 0 { "new sp gfn " } else { "existing sp gfn " });
            out.put_hex(frame.get(event), 1);
            out.push(b' ');
        }
        put_role(role.get(event) as u32 ^ turned_bits, out);
        out.put(" root ");
        out.put_unsigned((roots.get(event) as u32).into());
        out.put(if unsync.get(event) != 0 { " unsync" } else { " sync" });
    }))
}

/// Reads the word as Linux 5.1 laid it out.
fn put_role(word: u32, out: &mut Vec<u8>) {
    let pick = |bit: u32, set, clear| if word >> bit & 1 != 0 { set } else { clear };
    out.put_unsigned((word & 15).into());
    out.put([b' ', b'q', b'0' + (word >> 5 & 3) as u8]);
    let parts = [
        pick(7, " direct ", " "),
        pick(9, "w", "-"),
        pick(10, "u", "-"),
        pick(8, "x", "-"),
        pick(11, " invalid", ""),
        pick(WIDE_ENTRIES, " pae", " !pae"),
        pick(12, " nxe", " !nxe"),
        pick(13, " wp", " !wp"),
        pick(14, " smep", ""),
        pick(15, " smap", ""),
        if word >> 24 != 0 { " smm" } else { "" },
    ];
    parts.iter().for_each(|part| out.put(part));
}
