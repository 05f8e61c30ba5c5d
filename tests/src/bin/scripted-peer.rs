//! Stands between a recorder and an agent on the loopback interface, and misbehaves on cue.
//!
//! `scripted-peer PORT AGENT_PORT STAGE FAULT` relays one control connection, and commits the fault
//! in place of the agent's first message of that stage.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, bail};

const METADATA: u32 = 3;
const METADATA_END: u32 = 4;
const RESPONSE: u32 = 7;
const CLOSED: u32 = 8;
const NOTE: u32 = 0x7401;
const BULK: u32 = 0x7402;

fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let [port, agent_port, stage, fault] = &words[..] else {
        bail!("usage: scripted-peer PORT AGENT_PORT STAGE FAULT");
    };
    let listener = TcpListener::bind(format!("127.0.0.1:{port}"))?;
    println!("listening");
    let (mut host, _) = listener.accept()?;
    let mut agent = TcpStream::connect(format!("127.0.0.1:{agent_port}"))?;
    let (mut from, mut to) = (host.try_clone()?, agent.try_clone()?);
    let relay = std::thread::spawn(move || std::io::copy(&mut from, &mut to));
    loop {
        let mut message = vec![0; 12];
        agent.read_exact(&mut message).context("the stage never came")?;
        message.resize(word(&message, 0) as usize, 0);
        agent.read_exact(&mut message[12..])?;
        if is_stage(&message, stage) {
            // An error is the recorder hanging up, which is what most faults are after.
            let _ = commit(fault, message, &mut host);
            let _ = relay.join();
            return Ok(());
        }
        host.write_all(&message)?;
    }
}

fn word(message: &[u8], index: usize) -> u32 {
    message.iter().skip(4 * index).take(4).fold(0, |word, &byte| word << 8 | u32::from(byte))
}

fn is_stage(message: &[u8], stage: &str) -> bool {
    match word(message, 1) {
        RESPONSE => stage == "response",
        BULK => stage == "symbols",
        METADATA => stage == "metadata",
        METADATA_END => stage == "metadata-end",
        CLOSED => stage == "closed",
        NOTE => message.ends_with(format!("\"{stage}\"}}").as_bytes()),
        _ => false,
    }
}

fn frame(id: u32, fixed: &[u8], payload: &[u8]) -> Vec<u8> {
    let header = [(12 + fixed.len() + payload.len()) as u32, id, fixed.len() as u32];
    [header.map(u32::to_be_bytes).as_flattened(), fixed, payload].concat()
}

/// A response like `real`, with these data ports.
fn with_ports(real: &[u8], count: u32, ports: &[u8]) -> Vec<u8> {
    let mut fixed = real[12..12 + word(real, 2) as usize].to_vec();
    fixed[4..8].copy_from_slice(&count.to_be_bytes());
    frame(RESPONSE, &fixed, ports)
}

/// The start of a file whose options claim to decompress to 4 GiB.
fn bomb() -> Vec<u8> {
    let mut file = b"\x17\x08\x44tracing7\0\0\x08\0\x10\0\0zstd\x001.5\0".to_vec();
    file.extend((file.len() as u64 + 8).to_le_bytes());
    file.extend([0, 0, 1, 0, 0, 0, 0, 0]);
    file.extend(16u64.to_le_bytes());
    file.extend([8, u32::MAX, 0, 0].map(u32::to_le_bytes).as_flattened());
    [frame(METADATA, &[], &file), frame(METADATA_END, &[], &[])].concat()
}

fn commit(fault: &str, real: Vec<u8>, host: &mut TcpStream) -> std::io::Result<()> {
    let mut repeat = |message: Vec<u8>, pause: u64| loop {
        host.write_all(&message)?;
        std::thread::sleep(Duration::from_millis(pause));
    };
    match fault {
        "chatter" => repeat(frame(NOTE, &[], br#"{"note":"beat"}"#), 100),
        "endless-metadata" => repeat(frame(METADATA, &[], &[0; 8000]).repeat(16), 0),
        "endless-symbols" => {
            repeat(frame(BULK, &[0, 0, 0, 1, 0, 0, 0, 0], &[0; 8000]).repeat(16), 0)
        }
        "cut" => host.shutdown(Shutdown::Both),
        "freeze" => host.write_all(&real[..7]),
        "huge" => host.write_all(&[0x7f; 12]),
        "many-cpus" => host.write_all(&with_ports(&real, 4000, &b"1\0".repeat(4000))),
        "false-count" => host.write_all(&with_ports(&real, u32::MAX, b"1\0")),
        "bad-port" => host.write_all(&with_ports(&real, 1, b"../x\0")),
        "bomb" => host.write_all(&bomb()),
        "escape" => {
            host.write_all(&frame(NOTE, &[], br#"{"note":"error","text":"\u001b[2Jgone"}"#))
        }
        other => panic!("there is no fault {other}"),
    }
}
