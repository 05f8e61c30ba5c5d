//! Formats with the text that C and the kernel give for them.

use super::*;
use crate::format::bytes::Endian;

const FIELDS: &str = "name: sample\nID: 1\nformat:\n\
    field:int a; offset:0; size:4; signed:1;\n\
    field:unsigned int b; offset:4; size:4; signed:0;\n\
    field:unsigned long p; offset:8; size:8; signed:0;\n\
    field:char s[8]; offset:16; size:8; signed:0;\n\
    field:u16 v[2]; offset:24; size:4; signed:0;\n\
    field:__data_loc char[] d; offset:28; size:4; signed:0;\n\nprint fmt: ";
/// a = -5, b = 13, p = 0x1021, s = "hello", v = {1, 300}, d = "dyn"
const PAYLOAD: &[u8] =
    b"\xfb\xff\xff\xff\x0d\0\0\0\x21\x10\0\0\0\0\0\0hello\0\0\0\x01\0\x2c\x01\x20\0\x04\0dyn\0";

struct SampleKernel;

impl Kernel for SampleKernel {
    fn long_size(&self) -> usize {
        8
    }

    fn symbol(&self, address: u64) -> Option<Symbol<'_>> {
        address.checked_sub(0x1000).map(|offset| Symbol { name: b"start", offset })
    }

    fn string(&self, address: u64) -> Option<&[u8]> {
        (address == 0x1021).then_some(b"constant")
    }
}

fn format(print_fmt: &str) -> Format {
    Format::parse("test", [FIELDS, print_fmt].concat().as_bytes(), Endian::Little, 8).unwrap()
}

/// Each line is a format, ` => `, and its text.
fn check(cases: &str) {
    for (print_fmt, expected) in cases.lines().map(|line| line.trim().split_once(" => ").unwrap()) {
        let (program, mut text) =
            (PrintProgram::compile(&format(print_fmt), &SampleKernel).unwrap(), vec![]);
        program.run(PAYLOAD, &SampleKernel, &mut text);
        assert_eq!(str::from_utf8(&text), Ok(expected), "{print_fmt}");
    }
}

#[test]
fn conversions_are_those_of_printf_and_the_kernel() {
    let cases = r#""%d %u %hhx %lld", REC->a, REC->a, REC->a, REC->a => -5 4294967291 fb -5
        "[%4d|%-4d|%04d|%+d|%#o]", REC->a, REC->a, REC->a, REC->b, REC->b => [  -5|-5  |-005|+13|015]
        "[%7s|%-5s|%.*s|%c]", REC->s, __get_str(d), 2, REC->s, REC->s[1] => [  hello|dyn  |he|e]
        "%p %ps %pS %s %p", REC->p, REC->p, REC->p, REC->p, 0 => 0x1021 start start+0x21 constant (nil)
        "%*phC|%ph|%3phN|%*ph|", 4, REC->s, REC->s, __get_dynamic_array(d), 0, REC->s => 68:65:6c:6c|68|64796e||
        "%pM %pa", REC->s, &REC->p => 68:65:6c:6c:6f:00 0x0000000000001021
        "a%cb %.0d % d %05.3d", REC->s[6], 0, REC->b, REC->b => ab 0  13 00013
        "[%8s]", __print_flags(REC->b, "|", {1, "A"}, {4, "C"}, {8, "D"}) => [   A|C|D]
        "%s", __print_flags(REC->b, "|", {1, "A"}, {1 << 2, "C"}) => A|C|0x8
        "%s %s", __print_symbolic(REC->b, {13, "X"}), __print_symbolic(1, {2, "Y"}) => X 0x1
        "%s %s", __print_array(REC->v, 2, 2), __print_hex(REC->v, 3) => {0x1,0x12c} 01 00 2c"#;
    check(cases);
}

#[test]
fn operators_types_and_signs_are_those_of_c() {
    let cases = r#""%d", REC->b - 3 - 1 => 9
        "%d", REC->b & (2 | 16) => 0
        "%d %d", REC->b ^ 1, 6 ^ 3 => 12 5
        "%d %d %d", REC->a < 0, REC->a < REC->b, REC->a < (long)REC->b => 1 0 1
        "%d %d %d", REC->a / 2, REC->a % 2, REC->a >> 1 => -2 -1 -3
        "%llx %llx", (u64)(REC->b - 14), (u64)~REC->v[0] => ffffffff fffffffffffffffe
        "%d %d", (s8)REC->v[1] - 50, -1 < 0xffffffff => -6 0
        "%lx", (typeof(REC->b))REC->a + 0UL => fffffffb
        "%p %u", (u32 *)REC->p + 1, ((u16 *)__get_dynamic_array(d))[1] => 0x1025 110
        "%s", !REC->b ? "x" : REC->b == 13 ? "y\t." : "z" => y	."#;
    check(cases);
}

#[test]
fn a_table_is_searched_as_the_kernel_searches_it() {
    let cases = r#""%s", __print_symbolic(REC->a, {-5, "EIO"}) => EIO
        "%s", __print_symbolic(REC->a, {5, "EIO"}) => 0xfffffffffffffffb
        "%s", __print_symbolic(REC->b, {1, "A"}, {0, ((void *)0)}, {13, "late"}) => 0xd
        "%s", __print_symbolic(REC->b - 13, {UNDEFINED, "A"}, {UNDEFINED + 0, "B"}) => 0x0
        "%s", __print_flags(REC->b, "|", {1 << UNDEFINED, "A"}, {2 * 2, "C"}) => C|0x9
        "[%s]", __print_flags(0, "|", {UNDEFINED, "A"}) => []
        "%s", __print_flags(1UL << 63, "|", {1UL << 63, "TOP"}) => TOP"#;
    check(cases);
}

#[test]
fn what_the_file_does_not_define_is_not_made_up() {
    let error = |text: &str| PrintProgram::compile(&format(text), &SampleKernel).unwrap_err();
    assert_eq!(error(r#""%u", REC->v[PIPE_B]"#), Error::Unknown("PIPE_B".into()));
    assert_eq!(error(r#""%lu", start - REC->p"#), Error::Unknown("start".into()));
    assert_eq!(error(r#""%d", REC->absent"#), Error::Unknown("absent".into()));
    assert_eq!(error(r#""%s", names[REC->b]"#), Error::Misuse("an array is missing"));
    assert_eq!(error(r#""%lx", (long)((struct page *)REC->p + 1)"#), Error::UnknownSize);
    assert_eq!(error(r#""%pM", REC->p"#), Error::Unrecorded);
    let function = Error::UnknownFunction("jiffies_to_msecs".into());
    assert_eq!(error(r#""%u", jiffies_to_msecs(REC->b)"#), function);
    check(r#""%p %u", (struct page *)start + REC->p, REC->b => (____ptrval____) 13"#);

    let mut text = Vec::new();
    RawProgram::by_types(&format("")).run(PAYLOAD, &SampleKernel, &mut text);
    assert_eq!(text, b" a=-5 b=13 p=0x1021 s=hello v={1,300} d=dyn");
}

#[test]
fn the_kernels_macros_are_understood() {
    let cases = r#""%s %d", __print_flags_u64(REC->b, "|", {1, "A"}), REC->b - 3 - 1 => A|0xc 9
        "%d", ({ int x = REC->a; int y = 2; x < y ? x : y; }) => -5
        "%llu", __print_ns_without_secs(REC->p) => 4129
        "%llu", (((ktime_t) { .tv64 = REC->p }).tv64) => 4129
        "%pI4", &REC->b => 13.0.0.0"#;
    check(cases);
}

#[test]
fn formats_beyond_the_limits_are_refused() {
    let error = |text: String| PrintProgram::compile(&format(&text), &SampleKernel).unwrap_err();
    let deep =
        |open: &str, close: &str| format!("\"%d\", {}1{}", open.repeat(999), close.repeat(999));
    for text in [deep("(", ")"), deep("!", ""), deep("", "+REC->a"), deep("1?1:", "")] {
        assert_eq!(error(text), Error::TooDeep);
    }
    assert_eq!(error(format!("\"{}\"", "x".repeat(MAX_LENGTH))), Error::TooLong);
    assert_eq!(error("\"%s\", decode(1)".into()), Error::UnknownFunction("decode".into()));
}

#[test]
fn raw_fields_borrow_conversions_until_the_format_ends() {
    let format = format(r#""%ps 0x%x", REC->p, REC->a"#);
    let mut text = Vec::new();
    RawProgram::new(&format, &SampleKernel).run(PAYLOAD, &SampleKernel, &mut text);
    assert_eq!(text, b" a=0xfffffffb b=13 p=0x1021 s=hello v=ARRAY[01, 00, 2c, 01] d=dyn");
}

#[test]
fn packed_arguments_are_aligned_but_for_strings() {
    let mut program = PackedProgram::compile(b"%s=%d %lx", Endian::Big, 4);
    let mut text = Vec::new();
    program.run(b"ab\0.\xff\xff\xff\xfe\0\0\x0a\xbc", 0, &SampleKernel, &mut text);
    assert_eq!(text, b"ab=-2 abc");
    let mut program = PackedProgram::compile(b" %ld %px", Endian::Big, 4);
    program.run(b"\xff\xff\xff\xfe\0\0\x0a\xbc", 0, &SampleKernel, &mut text);
    assert_eq!(text, b"ab=-2 abc -2 0xabc");
}

#[test]
fn a_table_is_chosen_as_the_format_chooses_it() {
    let format = format(
        r#""%s", REC->a == 1 ? __print_symbolic(REC->b, {13, "one"})
                             : __print_symbolic(REC->b, {13, "other"})"#,
    );
    assert_eq!(Symbolic::new(&format, "b").unwrap().name(PAYLOAD), Some("other"));
    assert!(Symbolic::new(&format, "p").is_none());
}
