Add-Type -AssemblyName System.IO.Compression.FileSystem
$Folder = New-Zip '1.0.0.0'
$Credential = [pscredential]::new('admin', [securestring]::new())
$HyperV = @{ VMName = 'vm'; Snapshot = 'clean'; Credential = $Credential }
$Ssh = @{ Ssh = 'admin@vm'; RestoreCommand = 'restore' }

# Returns what the script said, its JUnit XML, and the bundle's files by name.
function Invoke-Verifier([hashtable]$Arguments, [int]$ExitCode, [int]$Cycles = 1) {
    $output = New-Folder
    $said = Invoke-Script $Folder 'Invoke-RibsVerifier.ps1' ($Arguments + @{ OutputPath = $output; Cycles = $Cycles; TimeoutSeconds = 60 }) $ExitCode
    Assert-Equal (Get-ChildItem -LiteralPath $output | Sort-Object Name).Name 'bundle.zip', 'junit.xml'
    $xml = [xml][IO.File]::ReadAllText("$output/junit.xml")
    $counts = foreach ($element in 'testcase', 'failure', 'skipped') { $xml.SelectNodes("//$element").Count }
    Assert-Equal ('tests', 'failures', 'skipped' | ForEach-Object { $xml.SelectSingleNode("/testsuites/testsuite/@$_").Value }) $counts
    $files = @{}
    $bundle = [IO.Compression.ZipFile]::OpenRead("$output/bundle.zip")
    foreach ($entry in $bundle.Entries) { $files[$entry.FullName] = [IO.StreamReader]::new($entry.Open()).ReadToEnd() }
    $bundle.Dispose()
    @{ Said = $said; Xml = $xml; Files = $files }
}

# Requires that exactly these cases failed, each with these words.
function Assert-Failed([hashtable]$Result, [hashtable]$Cases) {
    $failed = @{}
    foreach ($node in $Result.Xml.SelectNodes('//failure')) {
        $failed["$($node.ParentNode.GetAttribute('classname')): $($node.ParentNode.GetAttribute('name'))"] = $node.GetAttribute('message')
    }
    Assert-Contains $Result.Said ($Cases.Keys | ForEach-Object { "failure  $_" })
    Assert-Equal ($failed.Keys | Sort-Object) ($Cases.Keys | Sort-Object)
    foreach ($name in $Cases.Keys) { Assert-Contains $failed[$name] $Cases[$name] }
}

Test-Case 'Hyper-V: an old snapshot passes, with clean errors when resources are low' {
    New-Machine @{ TestSigning = $false; Now = [datetime]'2001-02-03' }
    $culture, [cultureinfo]::CurrentCulture = [cultureinfo]::CurrentCulture, [cultureinfo]::InvariantCulture.Clone()
    [cultureinfo]::CurrentCulture.NumberFormat.NumberDecimalSeparator = ','
    try { $result = Invoke-Verifier $HyperV 0 } finally { [cultureinfo]::CurrentCulture = $culture }
    Assert-Equal $result.Xml.SelectNodes('//testcase[not(failure | skipped) and number(@time) >= 0]').Count 16
    $merged = $result.Xml.SelectNodes('//testcase[@classname = "selftest, adapter 0 port 1"]')
    Assert-Equal ($merged | ForEach-Object { "$($_.GetAttribute('name')) $($_.GetAttribute('time')) $($_.SelectNodes('skipped[@message = "a copy"]').Count)" }) 'send 0.250 0', 'registered memory 0.000 1'
    Assert-Equal $Vm.Calls.Where({ $_ -like 'verifier /flags*' }) @(
        'verifier /flags 0x22209BB /driver ibbus.sys ibsoft.sys ipoib.sys ndis.sys ibiou.sys ibsrp.sys'
        'verifier /flags 0x22209BB /faults 599   2 /driver ibbus.sys ibsoft.sys ipoib.sys ibiou.sys ibsrp.sys')
    Assert-Contains $result.Files['report/steps.log'] @(
        'traffic: Of 100 packets, Ethernet 2 sent 100 and Ethernet 3 received 100.'
        'traffic: Of 100 packets, Ethernet 3 sent 100 and Ethernet 2 received 100.'
        'A clean error, which is allowed')
    Assert-Contains "$($result.Files.Keys)" @(
        'junit.xml', 'report/verifier.txt', 'report/devices.txt', 'report/windows.txt', 'report/setupapi.dev.log'
        'report/System.evtx', 'ribs-verifier/ribs-hca/ibbus.pdb')
}

Test-Case 'SSH: a card is verified too and pings its peer, and each cycle is a step' {
    New-Machine
    Add-Card
    $Vm.State = 'Off'
    $Vm.Before.cycle = { $Vm.Before.Remove('cycle'); Add-IoUnit }
    $result = Invoke-Verifier ($Ssh + @{ Port = 2222; Peer = '192.0.2.1'; Address = '192.0.2.2'; SkipLowResources = $true }) 0 2
    Assert-Equal $Vm.Calls.Where({ $_ -like 'ssh * -Step cycle *' }).Count 2
    $shipped = Get-ChildItem -LiteralPath $Folder -Filter 'ribs-*' -Directory | ForEach-Object { $_.GetFiles('*.sys').Name }
    Assert-Equal ($Vm.Verifier.Drivers | Sort-Object) ($shipped + 'ndis.sys' | Sort-Object)
    Assert-Contains "$($Vm.Calls)" '-o Port=2222', "disable $Card"
    Assert-Equal $Vm.Calls.Where({ $_ -like 'disable RIBS\V*' }) 'disable RIBS\V1\UNIT'
    Assert-Contains $result.Files['report/steps.log'] 'Ethernet 5 sent 100 and Ethernet 5 received 100'
}

Test-Case 'what keeps the run from beginning is named' {
    New-Machine
    foreach ($case in @(@{ Ssh = 'admin@vm' }, 'either -RestoreCommand or -NoRestore'), @(($Ssh + @{ Peer = '192.0.2.1' }), 'go together'),
        @(($Ssh + @{ Debugger = 'absent.exe' }), 'absent.exe is missing')) {
        Assert-Contains (Invoke-Script $Folder 'Invoke-RibsVerifier.ps1' $case[0] 2) $case[1]
    }
    Assert-Failed (Invoke-Verifier @{ VMName = 'vm'; Snapshot = 'other'; Credential = $Credential } 1) @{ 'set-up: snapshot restored' = 'named other' }
    Assert-Failed (Invoke-Verifier @{ Ssh = 'admin@vm'; RestoreCommand = 'wrong' } 1) @{ 'set-up: snapshot restored' = 'failed with 1' }
    $Vm.State = 'Off'
    $result = Invoke-Verifier @{ Ssh = 'admin@vm'; NoRestore = $true } 1
    Assert-Failed $result @{ 'set-up: machine prepared' = 'within 60 s', 'Connection refused' }
    Assert-Equal ([regex]::Matches($result.Said, 'Waiting for the machine:\n.*Connection refused').Count) 1
    New-Machine @{ TestSigning = $false; SecureBoot = $true }
    Assert-Failed (Invoke-Verifier $HyperV 1) @{ 'set-up: drivers installed' = '-EnableSecureBoot Off' }
}

Test-Case 'each thing that the test looks for can fail it' {
    foreach ($case in @(
            { $Vm.Unverified = 'ipoib.sys', 'ndis.sys' }, @{ 'standard: drivers verified' = 'as loaded: ipoib.sys, ndis.sys.' }), @(
            { $Vm.Before.links = { $Vm.Verifier = $null } }, @{ 'standard: drivers verified' = 'as loaded: ibbus.sys, ibsoft.sys' }), @(
            { $Vm.Before.links = { $Vm.Verifier.Flags -= 0x80 } }, @{ 'standard: drivers verified' = 'checks 0x80 as off' }), @(
            { $Vm.Before.links = { Add-IoUnit }; $Vm.Unverified = 'ibiou.sys', 'ibsrp.sys' }, @{ 'standard: drivers verified' = 'as loaded: ibiou.sys, ibsrp.sys.' }), @(
            { $Vm.LinkUp = $false }, @{ 'standard: links up' = '0 of its 2 adapters' }), @(
            { $Vm.Lossy = $true }, @{ 'standard: traffic' = 'No traffic', 'sent 100 and Ethernet 3 received 99' }), @(
            { $Vm.SelfTest = 1, (Format-SelfTest '<failure message="wrong at byte 7"/>') }, @{ 'standard: ribs selftest' = 'failed'; 'selftest, adapter 0 port 1: send' = 'byte 7' }), @(
            { $Vm.SelfTest = 3, 'error: there is no InfiniBand adapter' }, @{ 'standard: ribs selftest' = 'failed with 3', 'no InfiniBand adapter' }), @(
            { $Vm.Before.cycle = { $Vm.Busy = $true } }, @{ 'standard: disable and enable' = 'without restarting' }), @(
            { $Vm.Before.cycle = { $Vm.StartProblem = 10 } }, @{ 'standard: disable and enable' = 'problem code 10' }), @(
            { $Vm.Pinned += 'ibbus.sys' }, @{ 'standard: drivers unloaded' = 'looked for: ibbus.sys.' }), @(
            { $Vm.Before['cycle low'] = { $Vm.Verifier.Delay = 9999; $Vm.SelfTest = -1073741819, '' } }, @{ 'low resources: disable and enable' = '0xC0000005' }), @(
            { $Vm.Before['cycle low'] = { $Vm.Verifier.Delay = 9999; $Vm.SelfTest = 1, (Format-SelfTest '<failure message="the data is wrong at byte 7"/>') } }, @{ 'low resources: disable and enable' = 'byte 7' }), @(
            { $Vm.FailedAllocations = 0 }, @{ 'low resources: drivers verified' = 'failed no allocation' })) {
        New-Machine
        & $case[0]
        Assert-Failed (Invoke-Verifier $Ssh 1) $case[1]
    }
}

Test-Case 'a crash under low resources is no clean error, and is analysed here' {
    New-Machine
    $Vm.Before['cycle low'] = { Stop-Windows 0xC4 }
    $debugger = Join-Path (New-Folder) 'kd.exe'
    [IO.File]::WriteAllText($debugger, '')
    $result = Invoke-Verifier ($Ssh + @{ Debugger = $debugger }) 1
    Assert-Failed $result @{ 'low resources: disable and enable' = 'ssh failed'; 'report: no crash' = 'crashed with bug check 0xC4 (0x62, 0x0, 0x0, 0xFFFFFFFFFFFFFFFF)' }
    Assert-Contains $result.Files['analysis.txt'] 'Analysed 8192 bytes', '!analyze -v', 'ribs.windbg', (Join-Path $Folder 'ribs-hca')
    Assert-Contains $result.Files['report/MEMORY.DMP'] 'PAGEDU64'
}

Test-Case 'a crash at boot is found, and analysed in the machine' {
    New-Machine
    $Vm.Debugger = $true
    $Vm.Before.boot = { Stop-Windows 0xC9 }
    $result = Invoke-Verifier $HyperV 1
    Assert-Failed $result @{ 'standard: Verifier on' = 'crashed while it restarted'; 'report: no crash' = 'bug check 0xC9' }
    Assert-Contains $result.Files['analysis.txt'] 'Analysed 8192 bytes'
}

Test-Case 'a restart between steps fails the run even without a dump' {
    New-Machine
    $Vm.Before.traffic = { $Vm.Boot++ }
    Assert-Failed (Invoke-Verifier $HyperV 1) @{ 'standard: traffic' = 'crashed or restarted'; 'report: no crash' = 'page file' }
}

Test-Case 'a hang times out, and an NMI gets its dump' {
    foreach ($arguments in $HyperV, ($Ssh + @{ NmiCommand = 'nmi' }), $Ssh) {
        New-Machine
        $Vm.Before.links = { $Vm.State = 'Hung' }
        $result = Invoke-Verifier $arguments 1
        if ($arguments -eq $Ssh) {
            Assert-Failed $result @{ 'standard: links up' = 'within 60 s'; 'report: logs fetched' = 'still on its disk' }
        } else {
            Assert-Failed $result @{ 'standard: links up' = 'within 60 s'; 'report: no crash' = 'hung, and was stopped with bug check 0x80' }
            Assert-Contains $result.Files['analysis.txt'] 'Install the Debugging Tools'
        }
    }
}

Test-Case "the machine's text stays text" {
    New-Machine
    $markup = "]]></system-out><testcase name='`"&amp;$([char]0xE9)$([char]::ConvertFromUtf32(0x1F600))"
    $Vm.Before.install = { throw "$markup$([char]27)[2J$([char]0)$([char]0xD800)`r::error::x`n##[error]y" }
    $result = Invoke-Verifier $Ssh 1
    Assert-Failed $result @{ 'set-up: drivers installed' = "${markup}?[2J??`n::error::x" }
    Assert-Contains $result.Said "${markup}?[2J??`n    | ::error::x`n    | ## [error]y"
}
