//! Keeps the layers of `docs/architecture.md` in order.

use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

/// The rows of the manual's table, each with its modules.
fn layers() -> Vec<Vec<String>> {
    let manual =
        fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/architecture.md"))
            .unwrap();
    let rows = manual.lines().skip_while(|line| !line.starts_with("| In `tracer/src`")).skip(2);
    let cells = rows.map_while(|row| row.strip_prefix("| ")?.split(" |").next());
    cells.map(|cell| cell.split(", ").map(|name| name.trim_matches('`').into()).collect()).collect()
}

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

#[test]
fn each_layer_uses_only_those_above_it() {
    let (root, layers) = (Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src")), layers());
    let rank = |name: &str| layers.iter().position(|row| row.iter().any(|module| module == name));
    let import = Regex::new(r"\bcrate::(\w+|\{[^;]*)").unwrap();
    let first_words = Regex::new(r"(?:^|[{,]\s*)(\w+)").unwrap();
    let mut wrong = Vec::new();
    for entry in
        fs::read_dir(root).unwrap().map(Result::unwrap).filter(|entry| entry.path().is_dir())
    {
        let layer = entry.file_name().into_string().unwrap();
        let own = rank(&layer).unwrap_or_else(|| panic!("the manual's table lacks {layer}"));
        for file in
            sources(&entry.path()).iter().filter(|file| file.extension().is_some_and(|e| e == "rs"))
        {
            let text = fs::read_to_string(file).unwrap();
            let code: Vec<_> =
                text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
            for found in import.captures_iter(&code.join("\n")) {
                for word in first_words.captures_iter(&found[1]) {
                    if word[1] != layer && rank(&word[1]).is_some_and(|used| used >= own) {
                        wrong.push(format!("{} uses {}", file.display(), &word[1]));
                    }
                }
            }
        }
    }
    assert!(layers.len() > 5 && wrong.is_empty(), "{wrong:#?}");
}
