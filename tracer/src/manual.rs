//! Holds the manual's links, limits, codes and paths against what they refer to.

use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// A page without its blocks of code.
fn prose(page: &Path) -> String {
    read(page).split("```").step_by(2).collect()
}

/// What a link calls the heading on this line.
fn anchor(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase();
    Some(title.replace(' ', "-").chars().filter(|&c| c.is_alphanumeric() || c == '-').collect())
}

#[test]
fn every_link_leads_to_a_page_and_its_heading() {
    let readme = in_project("README.md");
    let mut pages = vec![readme.clone()];
    for page in files_below("docs", "md") {
        let name = page.file_name().unwrap().to_string_lossy().into_owned();
        assert!(read(&readme).contains(&format!("(docs/{name})")), "the README lacks {name}");
        pages.push(page);
    }
    let link = Regex::new(r"\]\(([^):#]*)(?:#([^)]*))?\)").unwrap();
    let mut broken = Vec::new();
    for page in &pages {
        for found in link.captures_iter(&prose(page)) {
            let target =
                if found[1].is_empty() { page.clone() } else { page.with_file_name(&found[1]) };
            let has =
                |wanted: &str| prose(&target).lines().filter_map(anchor).any(|it| it == wanted);
            if !target.exists() || found.get(2).is_some_and(|wanted| !has(wanted.as_str())) {
                broken.push(format!("{}: {}", page.display(), &found[0]));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

/// The files below a folder that have this extension.
fn files_below(folder: &str, extension: &str) -> Vec<PathBuf> {
    let mut files = crate::layers::sources(&in_project(folder));
    files.retain(|file| file.extension().is_some_and(|own| own == extension));
    files
}

/// The largest value that `source` gives `name`, which is written `N`, `N << M` or `from_secs(N)`.
fn constant(source: &str, name: &str) -> Option<u64> {
    let value = r"(?:Duration::from_secs\()?([\d_]+)(?: << (\d+))?\)?[;,]";
    let definition = Regex::new(&format!(r"\b{name}: (?:\w+ = )?{value}")).unwrap();
    let values = definition.captures_iter(source).map(|found| {
        let shift: u32 = found.get(2).map_or(0, |shift| shift.as_str().parse().unwrap());
        found[1].replace('_', "").parse::<u64>().unwrap() << shift
    });
    values.max()
}

#[test]
fn every_limit_is_that_of_its_constant() {
    let page = read(&in_project("docs/limits.md"));
    let cell = Regex::new(r"\| ([\d,]+) (\w*)[^|]*<!-- (\S+) (\w+) --> \|").unwrap();
    let rows = page.lines().filter(|line| line.starts_with("| ") && !line.starts_with("| What"));
    for row in rows {
        let found = cell.captures(row).unwrap_or_else(|| panic!("this names no constant: {row}"));
        let unit = match &found[2] {
            "KiB" => 1 << 10,
            "MiB" => 1 << 20,
            "GiB" => 1 << 30,
            _ => 1,
        };
        let stated = found[1].replace(',', "").parse::<u64>().unwrap() * unit;
        let source = read(&in_project("tracer/src").join(&found[3]));
        assert_eq!(constant(&source, &found[4]), Some(stated), "{row}");
    }
}

#[test]
fn every_code_of_the_json_is_listed() {
    let page = read(&in_project("docs/json.md"));
    let code = Regex::new(r#":\s+"([a-z_]+)" => \("#).unwrap();
    let mut count = 0;
    for file in ["model", "analysis"]
        .map(|layer| files_below(&format!("tracer/src/{layer}"), "rs"))
        .concat()
    {
        for found in code.captures_iter(&read(&file)) {
            assert!(page.contains(&format!("`{}`", &found[1])), "{}", &found[1]);
            count += 1;
        }
    }
    assert!(count > 30, "{count}");
}

#[test]
fn every_path_of_the_architecture_exists() {
    let page = prose(&in_project("docs/architecture.md"));
    let path = Regex::new(r"`([\w/]+(?:/|\.rs))`").unwrap();
    for found in path.captures_iter(&page).filter(|found| &found[1] != "mod.rs") {
        let places = [in_project("tracer/src").join(&found[1]), in_project(&found[1])];
        assert!(places.iter().any(|place| place.exists()), "{}", &found[1]);
    }
}
