//! The examples of the manual and of `--help` must stay true to the command line.

use std::fs;
use std::path::Path;

use clap::Parser;

use super::{Command, command_line, help};

/// Each `tracer` command in some lines of shell, without what pipes or redirects it.
fn commands(text: &str) -> Vec<Vec<String>> {
    let text = text.replace("\\\n", " ");
    let command = |line: &str| {
        let line = line.trim_start();
        let line = line
            .split_once("$ ")
            .filter(|(prompt, _)| !prompt.contains(' '))
            .map_or(line, |(_, rest)| rest);
        let line = line.trim_start().trim_start_matches("sudo ");
        let words = shlex::split(line.starts_with("tracer ").then_some(line)?)
            .unwrap_or_else(|| panic!("{line}"));
        Some(
            words
                .into_iter()
                .take_while(|word| !word.starts_with(['|', '>', '&']) && !word.starts_with("2>"))
                .collect(),
        )
    };
    text.lines().filter_map(command).collect()
}

/// Parses a command line as far as that goes without touching the machine.
fn assert_parses(words: &[String], source: &str) {
    let outcome = match Command::try_parse_from(words) {
        Ok(Command::Recording(command)) => command.check_flags(),
        Err(error) if error.use_stderr() => Err(error.into()),
        _ => Ok(()),
    };
    outcome.unwrap_or_else(|error| panic!("{source}: {}: {error}", words.join(" ")));
}

#[test]
fn every_help_has_an_example_that_parses() {
    command_line().debug_assert();
    let mut top = command_line();
    let mut helps = vec![("tracer".to_owned(), top.render_long_help())];
    let subcommands =
        top.get_subcommands_mut().filter(|subcommand| subcommand.get_name() != "help");
    helps.extend(
        subcommands.map(|subcommand| (subcommand.get_name().into(), subcommand.render_long_help())),
    );
    for (name, help) in helps {
        let examples =
            commands(help.to_string().split_once("Example").map_or("", |(_, rest)| rest));
        assert!(!examples.is_empty(), "{name} --help has no example");
        examples.iter().for_each(|words| assert_parses(words, &name));
    }
}

#[test]
fn the_help_lists_every_command_once_as_an_order_that_fits_a_line() {
    let mut tracer = command_line();
    let help = tracer.render_help().to_string();
    let shown = tracer.get_subcommands().filter(|command| !command.is_hide_set());
    let mut count = 0;
    for command in shown.filter(|command| command.get_name() != "help") {
        let (name, about) = (command.get_name(), command.get_about().unwrap().to_string());
        let lines: Vec<_> =
            help.lines().filter(|line| line.starts_with(&format!("  {name} "))).collect();
        assert!(lines.len() == 1 && lines[0].ends_with(&about), "{name}: {lines:?}");
        assert!(lines[0].len() <= 80, "{}", lines[0]);
        let verb = about.split([' ', ',']).next().unwrap();
        assert!(!verb.ends_with('s'), "{name}: {about}");
        count += 1;
    }
    assert_eq!(count, help::GROUPS.iter().map(|(_, names)| names.len()).sum::<usize>());
}

#[test]
fn the_manuals_examples_parse() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let pages = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let mut count = 0;
    for page in pages
        .filter(|page| page.extension().is_some_and(|e| e == "md"))
        .chain([root.join("README.md")])
    {
        let text = fs::read_to_string(&page).unwrap();
        for words in text.split("```").skip(1).step_by(2).flat_map(commands) {
            assert_parses(&words, &page.display().to_string());
            count += 1;
        }
    }
    assert!(count > 20);
}
