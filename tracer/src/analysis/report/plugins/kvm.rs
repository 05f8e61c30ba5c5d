//! KVM's entries, exits and shadow pages. Guest addresses are named from the paired guest's file.

use super::Number;
use crate::analysis::report::body::{Body, Shared, body, plain};
use crate::analysis::report::names::Names;
use crate::format::bytes::Endian;
use crate::format::event::Format;
use crate::format::number_map::NumberMap;
use crate::format::print::out::{Out, Snippet};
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

/// `reason NAME`
struct Reason {
    code: Number,
    isa: Option<Number>,
    /// By the `isa` in the high half and the code in the low.
    names: NumberMap<u64, Snippet>,
}

impl Reason {
    fn of(format: &Format, field: &str) -> Option<Self> {
        let mut names = NumberMap::default();
        for (isa, prefix, list) in [(1, "", VMX_REASONS), (2, "EXIT_", SVM_REASONS)] {
            let mut code: u64 = 0;
            for word in list.split(' ') {
                code = word.parse().unwrap_or_else(|_| {
                    names.insert(isa << 32 | code, Snippet::new(format!("reason {prefix}{word}")));
                    code + 1
                });
            }
        }
        Some(Self { code: Number::of(format, field)?, isa: Number::of(format, "isa"), names })
    }

    #[inline]
    fn write(&self, event: &Event<'_>, out: &mut Vec<u8>) {
        let (isa, code) = (self.isa.map_or(1, |isa| isa.get(event)), self.code.get(event));
        match self.names.get(&(isa << 32 | code & 0xffff_ffff)) {
            Some(name) => out.put_snippet(name),
            None if !matches!(isa, 1 | 2) => out.put("reason UNKNOWN-ISA"),
            None => out.put(format!("reason UNKNOWN ({code})")),
        }
    }
}

/// Appends the guest's symbol, if the event's task runs a vCPU of a paired guest.
#[inline]
fn put_guest_symbol(address: u64, shared: &Shared<'_>, event: &Event<'_>, out: &mut Vec<u8>) {
    let mut guests = shared.recording.guests_of(event.machine_index());
    let guest = guests.find(|(_, guest)| guest.vcpus().iter().any(|vcpu| vcpu.1 == event.pid()));
    if let Some(symbol) = guest.and_then(|(guest, _)| shared.names[guest].find(address)) {
        out.push(b' ');
        out.put_symbol(address, Some(symbol), symbol.offset != 0);
    }
}

#[inline]
fn put_rip(address: u64, shared: &Shared<'_>, event: &Event<'_>, out: &mut Vec<u8>) {
    out.put(" rip 0x");
    out.put_hex(address, 1);
    put_guest_symbol(address, shared, event, out);
}

/// On other machines than x86, trace-cmd complains of a field and goes on with the kernel's format.
fn lacking<'a>(field: &'static str, format: &'a Format, names: &Names<'a>) -> Body<'a> {
    let mut rest = plain(format, names);
    body(move |shared, event, out| {
        ["<CANT FIND FIELD ", field, ">"].iter().for_each(|part| out.put(part));
        rest(shared, event, out);
    })
}

pub(super) fn entry<'a>(format: &Format) -> Option<Body<'a>> {
    let (vcpu, rip) = (Number::of(format, "vcpu_id"), Number::of(format, "rip"));
    Some(body(move |shared, event, out| {
        match vcpu {
            Some(vcpu) => {
                out.put(" vcpu ");
                out.put_unsigned((vcpu.get(event) as u32).into());
            }
            None => out.put("CAN'T FIND FIELD \"vcpu_id\""),
        }
        match rip {
            Some(rip) => put_rip(rip.get(event), shared, event, out),
            None => out.put("<CANT FIND FIELD rip>"),
        }
    }))
}

pub(super) fn exit<'a>(format: &'a Format, names: &Names<'a>) -> Option<Body<'a>> {
    let Some(reason) = Reason::of(format, "exit_reason") else {
        return Some(lacking("exit_reason", format, names));
    };
    let (rip, info) = (Number::of(format, "guest_rip"), Number::all(format, ["info1", "info2"]));
    Some(body(move |shared, event, out| {
        reason.write(event, out);
        match rip {
            Some(rip) => put_rip(rip.get(event), shared, event, out),
            None => out.put("<CANT FIND FIELD guest_rip>"),
        }
        if let Some([first, second]) = info {
            out.put(" info ");
            out.put_hex(first.get(event), 1);
            out.push(b' ');
            out.put_hex(second.get(event), 1);
        }
    }))
}

pub(super) fn instruction(format: &Format) -> Option<Body<'_>> {
    let [base, rip, length, failed] = Number::all(format, ["csbase", "rip", "len", "failed"])?;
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

pub(super) fn nested_exit<'a>(
    format: &'a Format,
    names: &Names<'a>,
    with_rip: bool,
) -> Option<Body<'a>> {
    let rip = Number::of(format, "rip");
    let mut rest = match Reason::of(format, "exit_code") {
        None => lacking("exit_code", format, names),
        Some(reason) => {
            let labels = [" info1 ", " info2 ", " int_info ", " int_info_err "];
            let fields = ["exit_info1", "exit_info2", "exit_int_info", "exit_int_info_err"];
            let fields = Number::all(format, fields)?;
            body(move |_, event, out| {
                reason.write(event, out);
                for (label, field) in labels.iter().zip(fields) {
                    out.put(label);
                    out.put_hex(field.get(event), 1);
                }
            })
        }
    };
    Some(match rip {
        _ if !with_rip => rest,
        None => lacking("rip", format, names),
        Some(rip) => body(move |shared, event, out| {
            out.put(" rip ");
            out.put_hex(rip.get(event), 1);
            put_guest_symbol(rip.get(event), shared, event, out);
            rest(shared, event, out);
        }),
    })
}

pub(super) fn shadow_page<'a>(format: &Format) -> Option<Body<'a>> {
    let [role, roots, unsync] = Number::all(format, ["role", "root_count", "unsync"])?;
    let found = Number::all(format, ["created", "gfn"]);
    Some(body(move |_, event, out| {
        if let Some([created, frame]) = found {
            out.put(if created.get(event) != 0 { "new sp gfn " } else { "existing sp gfn " });
            out.put_hex(frame.get(event), 1);
            out.push(b' ');
        }
        put_role(role.get(event) as u32, role.endian, out);
        out.put(" root ");
        out.put_unsigned((roots.get(event) as u32).into());
        out.put(if unsync.get(event) != 0 { " unsync" } else { " sync" });
    }))
}

/// Reads the word as Linux 5.1 laid it out, as trace-cmd does for every kernel.
fn put_role(word: u32, endian: Endian, out: &mut Vec<u8>) {
    if endian == Endian::Big {
        return out.put(format!("WORD: {word:08x}"));
    }
    let pick = |bit: u32, set, clear| if word >> bit & 1 != 0 { set } else { clear };
    out.put_unsigned((word & 15).into());
    out.put([b' ', b'q', b'0' + (word >> 5 & 3) as u8]);
    let parts = [
        pick(7, " direct ", " "),
        pick(9, "w", "-"),
        pick(10, "u", "-"),
        pick(8, "x", "-"),
        pick(11, " invalid", ""),
        pick(4, " pae", " !pae"),
        pick(12, " nxe", " !nxe"),
        pick(13, " wp", " !wp"),
        pick(14, " smep", ""),
        pick(15, " smap", ""),
        if word >> 24 != 0 { " smm" } else { "" },
    ];
    parts.iter().for_each(|part| out.put(part));
}
