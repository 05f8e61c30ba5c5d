//! Notes, problems and warnings: values with a stable code, which become sentences only when they
//! are shown. Scripts rely on the codes, so a released one never changes. A sentence may.

use std::fmt::Display;

use serde::Serializer;
use serde::ser::SerializeMap;

/// A value that is shown as a sentence, and known to programs by its code.
pub(crate) trait Coded: Display {
    /// In snake_case.
    fn code(&self) -> &'static str;
}

/// Defines an enum that is [`Coded`]. Each variant is `Name { fields }: "code" => (sentence)`,
/// where the sentence is as for `format!`, and can use the fields.
macro_rules! coded {
    (
        $(#[$attribute:meta])*
        enum $name:ident {$(
            $(#[$doc:meta])*
            $variant:ident $({ $($field:ident: $type:ty),* })?: $code:expr => ($($sentence:tt)*),
        )*}
    ) => {
        $(#[$attribute])*
        pub(crate) enum $name {
            $($(#[$doc])* $variant $({ $($field: $type),* })?,)*
        }

        impl $crate::base::notes::Coded for $name {
            #[allow(unused_variables, reason = "few codes depend on a field")]
            fn code(&self) -> &'static str {
                match self {
                    $(Self::$variant $({ $($field),* })? => $code,)*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match self {
                    $(Self::$variant $({ $($field),* })? => write!(f, $($sentence)*),)*
                }
            }
        }
    };
}
pub(crate) use coded;

/// For a flattened field: gives the lists `notes` and `note_codes`.
pub(crate) fn as_notes<S: Serializer>(list: &[impl Coded], out: S) -> Result<S::Ok, S::Error> {
    serialize(list, ["notes", "note_codes"], out)
}

/// The same for `problems` and `problem_codes`.
pub(crate) fn as_problems<S: Serializer>(list: &[impl Coded], out: S) -> Result<S::Ok, S::Error> {
    serialize(list, ["problems", "problem_codes"], out)
}

fn serialize<S: Serializer>(
    list: &[impl Coded],
    [sentences, codes]: [&str; 2],
    out: S,
) -> Result<S::Ok, S::Error> {
    let mut fields = out.serialize_map(Some(2))?;
    fields.serialize_entry(sentences, &list.iter().map(ToString::to_string).collect::<Vec<_>>())?;
    fields.serialize_entry(codes, &list.iter().map(Coded::code).collect::<Vec<_>>())?;
    fields.end()
}

#[cfg(test)]
mod tests {
    use serde_json::{json, value};

    use super::*;

    coded! {
        enum Weather {
            Rain { hours: u32 }: "rain" => ("It rained for {hours} hours."),
            Calm: "calm" => ("Nothing happened."),
        }
    }

    #[test]
    fn sentences_and_codes_are_in_the_same_order() {
        let json = as_notes(&[Weather::Rain { hours: 2 }, Weather::Calm], value::Serializer);
        let notes = ["It rained for 2 hours.", "Nothing happened."];
        assert_eq!(json.unwrap(), json!({ "notes": notes, "note_codes": ["rain", "calm"] }));
    }
}
