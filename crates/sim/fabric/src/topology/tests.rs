use super::*;

const NEW: &str = r#"#
# Topology file
#

vendid=0x2c9
devid=0xb924
sysimgguid=0x1003
switchguid=0x1000(1001)
Switch	8 "S-0000000000001000"		# "the "big" switch" base port 0 lid 1 lmc 0
[3]	"H-0000000000002000"[2](2abc) 		# "alpha 1xSDR" lid 2 4xSDR
[5][ext 1]	"H-0000000000003000"[1](3001) 		# "béta" lid 3 4xEDR

devid=0x6282
caguid=0x2000
Ca	2 "H-0000000000002000"		# "alpha 1xSDR"
[2](2abc) 	"S-0000000000001000"[3]		# lid 2 lmc 0 "the "big" switch" lid 1 4xSDR

Ca	1 "H-0000000000003000"		# "béta"
[1]	"S-0000000000001000"[5][ext 1]
"#;

fn refusal(text: &str) -> String {
    Topology::parse(text.as_bytes()).unwrap_err().to_string()
}

fn cas(count: usize, ports: u8) -> Vec<CaSpec> {
    (0..count)
        .map(|index| CaSpec { name: format!("ca{index}"), device_id: 0x6274, ports })
        .collect()
}

#[test]
fn a_file_gives_names_guids_and_cables() {
    let topology = Topology::parse(NEW.as_bytes()).unwrap();
    let [switch, alpha, beta] = topology.nodes() else { panic!() };
    assert_eq!((&*switch.name, switch.port_guid(1)), (r#"the "big" switch"#, Guid(0x1001)));
    assert_eq!((alpha.device_id, alpha.port_guid(2)), (0x6282, Guid(0x2abc)));
    assert_eq!(alpha.cabled_ports().collect::<Vec<_>>(), [2]);
    assert_eq!(alpha.ports[1].limit, Link { width: LinkWidth::X4, speed: LinkSpeed::SDR });
    assert_eq!((&*beta.name, beta.guid, beta.port_guid(1)), ("béta", Guid(0x3000), Guid(0x3001)));
    assert_eq!(beta.ports[0].limit.speed, LinkSpeed::QDR);
    assert!(topology.cables().any(|cable| cable == [(beta.guid, 1), (switch.guid, 5)]));
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let utf16 = format!("\u{feff}{NEW}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        NEW.replace('\n', "\r\n"),
        NEW.replace('\n', "\r"),
        NEW.replace('\t', "    ").replace('\n', " \n  "),
        format!("\u{feff}Non-Chassis Nodes\n{}", NEW.trim_end()),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        assert_eq!(Topology::parse(&bytes).unwrap(), Topology::parse(NEW.as_bytes()).unwrap());
    }
}

#[test]
fn a_wrong_file_is_refused_with_its_line_and_cause() {
    for (from, to, message) in [
        ("devid=0xb924", "devid=0x1b924", "line 6: expected a hexadecimal number of up to 16 bits"),
        (
            "vendid",
            "\x1b[2J",
            r#"line 5: expected a Switch or Ca line, a [port] line or name=value, but found "\u{1b}[2J"#,
        ),
        ("Switch\t8", "Switch\t300", "line 9: expected a number from 1 to 254"),
        ("Switch\t8", "Switch\t4", "line 11: port 5 is past the node's last, 4"),
        ("[5][ext 1]\t", "[3]", "line 11: port 3 already has a cable, on line 10"),
        ("1000\"[3]", "1000\"[4]", "line 10: line 16 cables \"H-0000000000002000\"[2] elsewhere"),
        ("3000\"[1]", "3000\"[9]", "line 11: \"H-0000000000003000\", on line 18, lists no port 9"),
        ("Ca\t1 \"H", "Ca\t1 \"X", "line 11: no node is declared as \"H-0000000000003000\""),
        ("Ca\t1", "Rt\t1", "line 18: routers are not simulated"),
        ("caguid=0x2000", "caguid=0x1000", "line 15: GUID 0x0000000000001000 already belongs to"),
        ("\ndevid=0x6282", "Ca 1 \"lost\"", "line 12: no path through switches leads from"),
    ] {
        let refusal = refusal(&NEW.replace(from, to));
        assert!(refusal.starts_with(message), "{refusal}");
    }
    assert_eq!(refusal("# nothing\n"), "the file has no Switch or Ca line");
}

#[test]
fn a_file_that_is_cut_short_never_loses_a_cable_in_silence() {
    let complete = NEW.rfind("[ext").unwrap();
    for length in 0..complete {
        let cables = Topology::parse(&NEW.as_bytes()[..length]).map_or(0, |it| it.cables().count());
        assert_eq!(cables, 0, "{length}");
    }
}

#[test]
fn limits_are_stated() {
    assert!(refusal(&" ".repeat(Topology::MAX_FILE_BYTES + 1)).contains("limit of 8 MiB"));
    let nodes = |kind, count| (0..count).map(|n| format!("{kind} 2 \"{n}\"\n")).collect::<String>();
    assert!(refusal(&nodes("Ca", 5000)).starts_with("line 4097: the limit is 4096"));
    assert!(refusal(&nodes("Switch", 300)).starts_with("line 257: the limit is"));

    let chain = (0..65).map(|n| {
        let down = if n < 64 { format!("[2] \"{}\"[1]\n", n + 1) } else { String::new() };
        let up = if n > 0 { format!("[1] \"{}\"[2]\n", n - 1) } else { String::new() };
        format!("Switch 2 \"{n}\"\n{down}{up}")
    });
    assert!(refusal(&chain.collect::<String>()).ends_with("more than 63 hops away"));
}

#[test]
fn generated_shapes_hold_what_they_have_room_for() {
    assert_eq!(Topology::one_switch(&cas(127, 2)).unwrap().cables().count(), 2 * 254);
    assert_eq!(Topology::fat_tree(36, &cas(648, 1)).unwrap().nodes().len(), 648 + 36 + 18);
    assert!(Topology::one_switch(&cas(255, 1)).is_err());
    assert!(Topology::one_switch(&cas(1, 0)).is_err());
    assert!(Topology::fat_tree(36, &cas(649, 1)).is_err());
    assert!(Topology::fat_tree(5, &cas(2, 1)).is_err());
}
