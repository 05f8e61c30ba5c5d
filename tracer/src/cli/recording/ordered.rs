//! Lets a derived subcommand have flags whose order matters.

use std::marker::PhantomData;

use clap::{ArgMatches, Command};

/// A set of such flags.
pub(in crate::cli) trait Spec {
    fn add(command: Command) -> Command;
}

/// Keeps clap's matches, which know each flag's position.
pub(in crate::cli) struct Ordered<S> {
    pub(in crate::cli) matches: ArgMatches,
    spec: PhantomData<S>,
}

impl<S> clap::FromArgMatches for Ordered<S> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self { matches: matches.clone(), spec: PhantomData })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.matches = matches.clone();
        Ok(())
    }
}

impl<S: Spec> clap::Args for Ordered<S> {
    fn augment_args(command: Command) -> Command {
        S::add(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        S::add(command)
    }
}
