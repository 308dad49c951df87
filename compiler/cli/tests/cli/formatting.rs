//! `fmt`.

use crate::Folder;

const MESSY: &str = "const  A=1 ;// one\nconst B = 2;\n";
const TIDY: &str = "const A = 1; // one\nconst B = 2;\n";

#[test]
fn a_file_is_formatted_in_place_and_check_only_tells() {
    let folder = Folder::new();
    folder.write("a.attn", MESSY);
    folder.attnc("fmt a.attn --check").fails(1, "a.attn:1:");
    assert_eq!(folder.text("a.attn"), MESSY);
    folder.attnc("fmt a.attn").ok();
    assert_eq!(folder.text("a.attn"), TIDY);

    let modified = || folder.path("a.attn").metadata().unwrap().modified();
    let before = modified().unwrap();
    folder.attnc("fmt a.attn --check").ok();
    folder.attnc("fmt a.attn").ok();
    assert_eq!(modified().unwrap(), before);
}

#[test]
fn a_dash_formats_standard_input() {
    let folder = Folder::new();
    folder.write("a.attn", MESSY);
    assert_eq!(folder.shell("$0 fmt - < a.attn").ok(), TIDY);
    assert_eq!(folder.made(), ["a.attn"]);
}

#[test]
fn a_byte_order_mark_and_line_ends_survive() {
    let folder = Folder::new();
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    folder.write("a.attn", windows(MESSY));
    folder.attnc("fmt a.attn").ok();
    assert_eq!(folder.text("a.attn"), windows(TIDY));
}

#[test]
fn what_cannot_be_read_is_left_alone_and_the_rest_is_formatted() {
    let folder = Folder::new();
    for (bad, why) in [
        (&b"const  A = ;"[..], "bad.attn:1:12"),
        (b"const  A = 1; // caf\xe9", "not UTF-8"),
    ] {
        folder.write("bad.attn", bad);
        folder.write("good.attn", MESSY);
        folder.attnc("fmt bad.attn good.attn").fails(1, why);
        assert_eq!(folder.bytes("bad.attn"), bad);
        assert_eq!(folder.text("good.attn"), TIDY);
    }
}
