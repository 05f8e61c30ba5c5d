//! The two messages that open a recording.

use super::{Error, Words, frame, id, padded_name};
use crate::format::ids::TraceId;

/// Starts the part of either message that only a tracer reads. A version follows it.
const MAGIC: [u8; 8] = *b"tracer\0\0";

mod parameter {
    pub(super) const ARGUMENTS: u32 = 0;
    pub(super) const SYNC_OFFERS: u32 = 1;
    pub(super) const TRACER: u32 = 0x7401;
}

/// The host's opening. Its flag that offers FIFOs is neither sent nor heeded: we use sockets.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Request {
    pub(crate) trace_id: TraceId,
    /// Flags of `record`, one word each.
    pub(crate) arguments: Vec<String>,
    pub(crate) sync_offers: Vec<String>,
    /// The version of the private messages, if the sender is a tracer.
    pub(crate) tracer: Option<u32>,
}

/// The agent's answer.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Response {
    pub(crate) trace_id: TraceId,
    pub(crate) page_size: u32,
    /// The chosen sync protocol and its port.
    pub(crate) sync: Option<(String, u32)>,
    /// One for each CPU, online or not.
    pub(crate) data_ports: Vec<u32>,
    /// The agreed version of the private messages, if both sides are tracers.
    pub(crate) tracer: Option<u32>,
}

impl Request {
    pub(super) fn encode(&self) -> Result<Vec<u8>, Error> {
        let mut payload = Vec::new();
        let mut add = |id: u32, value: &[u8]| {
            payload.extend(id.to_be_bytes());
            payload.extend((value.len() as u32).to_be_bytes());
            payload.extend(value);
        };
        if !self.arguments.is_empty() {
            let count = (self.arguments.len() as u32).to_be_bytes();
            add(parameter::ARGUMENTS, &[&count[..], &join(&self.arguments)].concat());
        }
        if !self.sync_offers.is_empty() {
            // Stock agents drop the last name unless an empty one follows it.
            add(parameter::SYNC_OFFERS, &[&join(&self.sync_offers)[..], &[0]].concat());
        }
        if let Some(version) = self.tracer {
            add(parameter::TRACER, &greeting(version));
        }
        frame(id::TRACE_REQ, &[[0; 8], self.trace_id.0.to_be_bytes()].concat(), &payload)
    }

    pub(super) fn decode(mut fixed: Words<'_>, payload: &[u8]) -> Result<Self, Error> {
        fixed.array::<8>("request")?;
        let mut request = Self { trace_id: TraceId(fixed.u64("request")?), ..Self::default() };
        let mut rest = Words(payload);
        while rest.0.len() > 8 {
            let id = rest.u32("parameters")?;
            let length = rest.u32("parameters")? as usize;
            let (value, tail) =
                rest.0.split_at_checked(length).ok_or(Error::Short("parameters"))?;
            rest = Words(tail);
            match id {
                parameter::ARGUMENTS => {
                    let mut value = Words(value);
                    let count = value.u32("arguments")?;
                    request.arguments = take(value.0, count, "arguments")?;
                }
                parameter::SYNC_OFFERS => {
                    request.sync_offers = strings(value).filter(|name| !name.is_empty()).collect();
                }
                parameter::TRACER => request.tracer = version(Words(value)),
                _ => {}
            }
        }
        Ok(request)
    }
}

impl Response {
    pub(super) fn encode(&self) -> Result<Vec<u8>, Error> {
        let (protocol, port) = self.sync.as_ref().map_or(("", 0), |(name, port)| (name, *port));
        let mut fixed =
            [0, self.data_ports.len() as u32, self.page_size].map(u32::to_be_bytes).concat();
        fixed.extend(self.trace_id.0.to_be_bytes());
        fixed.extend(padded_name(protocol)?);
        fixed.extend(port.to_be_bytes());
        fixed.extend(self.tracer.map(greeting).unwrap_or_default());
        let ports: Vec<String> = self.data_ports.iter().map(u32::to_string).collect();
        frame(id::TRACE_RESP, &fixed, &join(&ports))
    }

    pub(super) fn decode(mut fixed: Words<'_>, payload: &[u8]) -> Result<Self, Error> {
        fixed.u32("response")?;
        let cpus = fixed.u32("response")?;
        let page_size = fixed.u32("response")?;
        let trace_id = TraceId(fixed.u64("response")?);
        let protocol = fixed.name()?;
        let sync_port = fixed.u32("response")?;
        let data_ports = take(payload, cpus, "CPUs")?
            .iter()
            .map(|port| port.parse().or(Err(Error::Bad("data port"))))
            .collect::<Result<_, _>>()?;
        let sync = (!protocol.is_empty()).then_some((protocol, sync_port));
        Ok(Self { trace_id, page_size, sync, data_ports, tracer: version(fixed) })
    }
}

fn greeting(version: u32) -> Vec<u8> {
    [&MAGIC[..], &version.to_be_bytes()].concat()
}

fn version(mut greeting: Words<'_>) -> Option<u32> {
    (greeting.array("greeting").ok()? == MAGIC).then(|| greeting.u32("greeting").ok())?
}

fn join(strings: &[String]) -> Vec<u8> {
    strings.iter().flat_map(|string| string.bytes().chain([0])).collect()
}

/// The NUL-terminated strings in `bytes`.
fn strings(bytes: &[u8]) -> impl Iterator<Item = String> {
    let whole = bytes.split_inclusive(|&byte| byte == 0).filter_map(|s| s.strip_suffix(&[0]));
    whole.map(|string| String::from_utf8_lossy(string).into_owned())
}

fn take(bytes: &[u8], announced: u32, what: &'static str) -> Result<Vec<String>, Error> {
    let taken: Vec<String> = strings(bytes).take(announced as usize).collect();
    if taken.len() < announced as usize {
        return Err(Error::Count { what, announced, found: taken.len() });
    }
    Ok(taken)
}
