//! Each of InfVerif's rules that packaging applies, with an INF that breaks it.

use ribs_package::inf::Inf;

const INF: &str = r#"[Version]
Signature = "$Windows NT$"
Class = Net
ClassGuid = {4d36e972-e325-11ce-bfc1-08002be10318}
Provider = %Maker%
CatalogFile = a.cat
PnpLockdown = 1
DriverVer = 01/02/2025,1.2.3.4
[SourceDisksNames]
1 = Disk
[SourceDisksFiles]
a.sys = 1
[DestinationDirs]
DefaultDestDir = 13
[Manufacturer]
%Maker% = Models, NTamd64.10.0...16299
[Models.NTamd64.10.0...16299]
Device = A, ROOT\a
[A.NT]
CopyFiles = @a.sys
AddReg = A.Values
[A.Values]
HKR, Ndi, Service, 0, Main
HKR, , List, 0x00010008, item
[A.NT.Services]
AddService = Main, 2, A.Service
[A.Service]
ServiceType = 1
StartType = 3
ErrorControl = 1
ServiceBinary = %13%\a.sys
AddReg = A.Parameters
[A.Parameters]
HKR, Parameters\Sub, Bytes, 1, 0a
[Strings]
Maker = Contoso
"#;

const SERVICE: &str = "ServiceType = 1\nStartType = 1\nErrorControl = 1\nServiceBinary = x";

fn refusal(bytes: &[u8]) -> Option<String> {
    Inf::parse_strictly("x.inf".as_ref(), bytes).err().map(|error| error.to_string())
}

#[test]
fn our_infs_keep_the_rules() {
    let shipped = [
        include_str!("../../../inf/ribs-hca.inf"),
        include_str!("../../../inf/ribs-ipoib.inf"),
        include_str!("../../../inf/ribs-iou.inf"),
        include_str!("../../../inf/ribs-srp.inf"),
    ];
    for text in shipped.into_iter().chain([INF]) {
        assert_eq!(refusal(text.as_bytes()), None);
    }
}

#[test]
fn a_breach_is_named_with_its_file_line_and_rule() {
    let second_way = format!("A.Service\nAddService = Main, , B\n[B]\n{SERVICE}\n[A.S");
    // The rule, the line that it blames, and the edit that breaks it.
    for (rule, line, right, wrong) in [
        (1001, 2, "Windows NT", "Windows"),
        (1002, 9, "[SourceDisksNames]", "[SourceDisksNames"),
        (1003, 36, "Contoso", "Société"),
        (1010, 4, "318}", "31}"),
        (1088, 4, "Class = Net", "Class = Net\nclass = Net"),
        (1088, 30, "StartType = 3", "StartType = 3\nStartType = 1"),
        (1100, 14, "= 13", "= 13, sub"),
        (1199, 16, "Models, NTamd64", "Models, NTamd64, NTamd64"),
        (1199, 16, "[Strings]", "[A.NT.Filters]\nAddFilter = Main, , F\n[Strings]"),
        (1203, 21, "= A.Values", "= B.Values"),
        (1204, 5, "Contoso", "Microsoft Corporation"),
        (1209, 35, "[Strings]", "[a.nt]\n[Strings]"),
        (1211, 18, "2, A.Service", "2, A.Service\nAddService = Other, 2, A.Service"),
        (1212, 35, "[Strings]", "[DefaultInstall.NTamd64]\n[Strings]"),
        (1213, 13, "a.sys = 1", "a.sys = 1\na.cat = 1"),
        (1214, 6, "a.cat", "a.txt"),
        (1217, 8, "1.2.3.4", "1.2.3.70000"),
        (1218, 8, "01/02/2025", "2025/01/02"),
        (1230, 20, "@a.sys", "@b.sys"),
        (1234, 1, "DriverVer", "; DriverVer"),
        (1234, 29, "StartType = 3", "StartType ="),
        (1235, 5, "= %Maker%", "= %Other%"),
        (1250, 26, "2, A.Service", "2, A.Service, , Setup"),
        (1251, 29, "StartType = 3", "StartType = 4"),
        (1265, 24, "0x00010008", "0x00000008"),
        (1267, 34, "1, 0a", "1, 100"),
        (1268, 30, "ErrorControl = 1", "ErrorControl = normal"),
        (1273, 12, "a.sys = 1", "a.sys = 2"),
        (1274, 19, "[A.NT]", "[A.NT$ARCH$]"),
        (1275, 20, "DefaultDestDir", "Others"),
        (1280, 3, "= Net", "= Mine"),
        (1281, 4, "{4d36e972", "{00000000"),
        (1285, 35, "[Strings]", "[ClassInstall32]\n[Strings]"),
        (1296, 18, "Main, 2", "Main, 0"),
        (1297, 15, "Models, NTamd64", "Models, NTarm64"),
        (1300, 21, "AddReg = A.Values", "RegisterDlls = A.Values"),
        (1303, 35, "[Strings]", "[A.NT.CoInstallers]\n[Strings]"),
        (1308, 21, "AddReg = A.Values", "DelReg = A.Values"),
        (1320, 24, "HKR, , List", "HKLM, Software, List"),
        (1322, 14, "= 13", "= 12"),
        (1323, 34, r"Parameters\Sub", "Sub"),
        (1324, 1, "PnpLockdown", "; PnpLockdown"),
        (1324, 7, "PnpLockdown = 1", "PnpLockdown = 0"),
        (1329, 24, "List", "UpperFilters"),
        (1333, 27, "A.Service\n[A.S", &second_way),
        (2083, 35, "[Strings]", "[A.Forgotten]\n[Strings]"),
        (2084, 31, r"%13%\a.sys", r"%12%\a.sys"),
        (2501, 23, "0, Main", "0, Other"),
    ] {
        let error = refusal(INF.replacen(right, wrong, 1).as_bytes()).expect(wrong);
        let placed = error.starts_with(&format!("x.inf:{line}: "));
        assert!(placed && error.ends_with(&format!("(InfVerif {rule})")), "{rule}: {error}");
    }
}

#[test]
fn only_ansi_and_little_endian_utf16_are_for_windows() {
    let text = INF.replace("Contoso", "Société");
    let marked = format!("\u{feff}{text}");
    let utf16 = |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    assert_eq!(refusal(&text.chars().map(|c| c as u8).collect::<Vec<_>>()), None);
    assert_eq!(refusal(&utf16(u16::to_le_bytes)), None);
    assert!(refusal(&utf16(u16::to_be_bytes)).unwrap().ends_with("(InfVerif 1003)"));
}
