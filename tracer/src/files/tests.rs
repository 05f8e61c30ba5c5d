use std::io::Write;

use super::*;

fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap().flatten();
    let mut names: Vec<_> = entries.map(|e| e.file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_file_appears_whole_or_not_at_all() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("a");
    fs::write(&path, "first").unwrap();
    // A rename between two links to one file does nothing.
    fs::hard_link(&path, old(&path)).unwrap();
    let destination = Destination::new(&path, &Inputs::default()).unwrap();
    let failed = destination.write(|file| -> Result<()> {
        file.write_all(b"half")?;
        anyhow::bail!("no more")
    });
    assert!(failed.is_err());
    assert_eq!(fs::read(&path).unwrap(), b"first");
    destination.write(|file| Ok(file.write_all(b"second")?)).unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"second");
    assert_eq!(fs::read(old(&path)).unwrap(), b"first");
    assert_eq!(names(directory.path()), ["a", "a.old"]);
}

#[test]
fn each_machine_has_a_name_of_its_own() {
    let path = |output: &str, guest| guest_path(output.as_ref(), guest);
    assert_eq!(path("a.b/trace.x.dat", "vm"), Path::new("a.b/trace.x-vm.dat"));
    assert_eq!(path("a.b/trace", "../vm"), Path::new("a.b/trace-.._vm"));
    let paths = machine_paths("t.dat".as_ref(), ["a_b-3", "a_b", "a/b"]);
    assert_eq!(paths, ["t.dat", "t-a_b-3.dat", "t-a_b.dat", "t-a_b-3-3.dat"].map(PathBuf::from));
}

#[test]
fn a_name_must_not_promise_another_format() {
    for (format, good, bad) in [
        (
            FileFormat::Perfetto,
            "x|x.PFTRACE|x.pb|a.csv/x|x.2026-01-02",
            "x.csv|x.CSV |.json|x.dat|x.svg|x.pftrace.gz|x.7z",
        ),
        (FileFormat::Svg, "x|x.Svg|x.tmp", "x.png|x.pftrace|x.svgz"),
        (FileFormat::TraceDat, "x|x.dat.1|trace.dat.host", "x.Json|x.pftrace|x.dat.gz|x.xls"),
    ] {
        good.split('|').for_each(|name| format.ensure_fits(name.as_ref()).unwrap());
        bad.split('|')
            .for_each(|name| assert!(format.ensure_fits(name.as_ref()).is_err(), "{name}"));
    }
}
