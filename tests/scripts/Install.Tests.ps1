# As text, the newer version is the lesser.
$Old, $New = (New-Zip '0.1.9.0'), (New-Zip '0.1.10.0')
$Unattended = @{ SoftwareHca = $true; TrustCertificate = $true }

function Invoke-Install([string]$Folder, [hashtable]$Arguments = $Unattended, [int]$ExitCode = 0) {
    Invoke-Script $Folder 'Install-Ribs.ps1' $Arguments $ExitCode
}

# All that the script may change.
function Get-State {
    $Vm.Devices | ForEach-Object { "$($_.Instance) $($_.Inf) $($_.Problem)" }
    [IO.Directory]::GetFiles((Get-MachinePath 'C:\Windows\INF')) | Sort-Object
    @($Vm.Certificates.Keys) + $Vm.Services.Keys + $Vm.EventSources.Keys + $Vm.Journal | Sort-Object
}

function Assert-Refused([string]$Folder, [hashtable]$Arguments, [string[]]$Words) {
    $before = Get-State
    Assert-Contains (Invoke-Install $Folder $Arguments 2) ($Words + 'Nothing was changed.')
    Assert-Equal (Get-State) $before
    Assert-Equal $Vm.Calls @()
}

function Assert-Running([string]$Version, [int]$Adapters) {
    Assert-Equal (Get-Store | ForEach-Object { $_.Version }) (@($Version) * 4)
    Assert-Equal (@(Get-Hca) + @(Get-Adapter) | ForEach-Object { "$($_.Version) $($_.Problem)" } | Select-Object -Unique) "$Version 0"
    Assert-Equal $Vm.LoadedBus, @(Get-Adapter).Count $Version, $Adapters
}

Test-Case 'each unfit machine is refused with the remedy' {
    foreach ($case in @(
            @{ Build = 18363 }, @('build 18363', 'Update to Windows 10 2004')), @(
            @{ Architecture = 'ARM64' }, 'Use an x64 one'), @(
            @{ Is64BitShell = $false }, 'no (x86) in its name'), @(
            @{ Administrator = $false }, 'Run as administrator'), @(
            @{ TestSigning = $false }, @('BitLocker', 'bcdedit /set testsigning on')), @(
            @{ Now = [datetime]'2001-02-03' }, @('clock says 2001-02-03', 'Set the clock')), @(
            @{ Now = $Certificate.NotAfter.AddDays(1) }, 'another certificate'), @(
            @{ TestSigning = $false; SecureBoot = $true; Administrator = $false }, @('-EnableSecureBoot Off', 'BitLocker', 'bcdedit', 'administrator'))) {
        New-Machine $case[0]
        Assert-Refused $New $Unattended $case[1]
    }
    Assert-Refused $New @{ Uninstall = $true } 'Run as administrator'
}

Test-Case 'a zip that is incomplete, or mixed with another, is refused' {
    New-Machine
    $broken = New-Zip '1.0.0.0'
    $Vm.Signer = @{ Thumbprint = 'another' }
    Assert-Refused $broken $Unattended 'no signature by ribs-test.cer'
    [IO.File]::WriteAllText("$broken/ribs-test.cer", 'text')
    Assert-Refused $broken $Unattended 'is not a certificate'
    [IO.File]::Delete("$broken/ribs-test.cer")
    [IO.File]::Delete("$broken/ribs-hca/ribs-hca.cat")
    Assert-Refused $broken $Unattended 'ribs-test.cer is missing', 'ribs-hca.cat is missing'
    Get-ChildItem -LiteralPath $broken -Filter 'ribs-*' | ForEach-Object { [IO.Directory]::Delete($_.FullName, $true) }
    Assert-Refused $broken $Unattended 'holds no package'
}

Test-Case 'the certificate is trusted only on a yes, and asked about once' {
    New-Machine
    foreach ($answer in $null, '', 'n', 'yes no') {
        $Vm.Answer = $answer
        Assert-Refused $New @{} $Certificate.Thumbprint, '-TrustCertificate'
    }
    $Vm.Answer, $Vm.Asked = ' Y ', 0
    foreach ($time in 1, 2) { Assert-Contains (Invoke-Install $New @{}) '-SoftwareHca adds an HCA' }
    Assert-Equal $Vm.Asked, $Vm.Certificates.Count, @(Get-Hca).Count 1, 2, 0
}

Test-Case "packages with Microsoft's signature need neither test signing nor trust" {
    New-Machine @{ SecureBoot = $true; TestSigning = $false }
    $signed = New-Zip '1.0.0.0'
    [IO.File]::Delete("$signed/ribs-test.cer")
    $Vm.SignedByMicrosoft = $true
    Invoke-Install $signed @{ SoftwareHca = $true }
    Assert-Running '1.0.0.0' 2
    Assert-Equal $Vm.Asked, $Vm.Certificates.Count 0, 0
}

Test-Case 'repeating changes nothing' {
    New-Machine
    Invoke-Install $New
    Assert-Running '0.1.10.0' 2
    $before = Get-State
    $Vm.Calls.Clear()
    Invoke-Install $New
    Assert-Equal (Get-State) $before
    Assert-Equal $Vm.Calls @()
}

Test-Case 'an upgrade and the way back keep both HCAs, and replace the bus driver that they share' {
    New-Machine
    Add-Card
    Invoke-Install $Old
    foreach ($device in $Vm.Devices) { $device.Setting = 'kept' }
    Assert-Contains (Invoke-Install $New @{}) 'Upgrading ribs-hca from 0.1.9.0 to 0.1.10.0'
    Assert-Running '0.1.10.0' 3
    Assert-Contains (Invoke-Install $Old @{}) 'Taking back ribs-hca from 0.1.10.0 to 0.1.9.0'
    Assert-Running '0.1.9.0' 3
    Assert-Equal ($Vm.Devices | ForEach-Object { $_['Setting'] }) (@('kept') * 6)
}

Test-Case 'a disabled card stays disabled' {
    New-Machine
    $device = Add-Card
    Invoke-Install $Old
    Stop-Device $device 22
    Assert-Contains (Invoke-Install $New) "$Card was disabled, and stays so."
    Assert-Equal $device.Problem, $device.Version 22, '0.1.10.0'
}

Test-Case 'an upgrade that does not start says why, and can be repeated or taken back' {
    foreach ($next in @($New, '0.1.10.0'), @($Old, '0.1.9.0')) {
        New-Machine
        Invoke-Install $Old
        $Vm.StartProblem = 10
        Assert-Contains (Invoke-Install $New $Unattended 1) 'problem code 10, status 0xC000009A', 'System event log', 'setupapi.dev.log'
        $Vm.StartProblem = 0
        Invoke-Install $next[0]
        Assert-Running $next[1] 2
    }
}

Test-Case 'repeating gives an HCA that has failed another try' {
    New-Machine
    $Vm.StartProblem = 52
    Assert-Contains (Invoke-Install $New $Unattended 1) 'rejects the signature'
    $Vm.StartProblem = 0
    Invoke-Install $New
    Assert-Running '0.1.10.0' 2
}

Test-Case 'a device that is in use asks for a restart' {
    New-Machine
    Invoke-Install $Old
    $Vm.Busy = $true
    Assert-Contains (Invoke-Install $New $Unattended 3010) 'Restart Windows'
    Assert-Contains (Invoke-Install $New @{ Uninstall = $true } 3010) 'Restart Windows'
}

Test-Case 'a restart that registering the software HCA needs is asked for' {
    New-Machine
    $Vm.RegistrationNeedsRestart = $true
    Assert-Contains (Invoke-Install $New $Unattended 3010) 'Restart Windows'
}

Test-Case 'an HCA that is in use, or cannot be enabled, leaves no other one disabled' {
    New-Machine
    Add-Card
    Invoke-Install $Old
    $Vm.Unwilling = $Card
    Assert-Contains (Invoke-Install $New $Unattended 1) "Cannot enable $Card"
    Assert-Equal (Get-Hca | ForEach-Object { $_.Problem }) 22, 0

    $Vm.Unwilling, $Vm.Busy = '', $true
    (Get-Device $Card).Problem = 10
    Assert-Contains (Invoke-Install $New $Unattended 3010) 'Restart Windows'
    Assert-Equal (Get-Hca | ForEach-Object { $_.Problem }) 10, 0
}

Test-Case 'removal undoes all of it and no more, and can be repeated' {
    New-Machine
    $Vm.Certificates["Root\$($Certificate.Thumbprint)"] = $Vm.Services['ibbus'] = $true
    $before = Get-State
    Add-Card
    Invoke-Install $Old
    Invoke-Install $New
    $Vm.Facts.TestSigning = $false
    foreach ($time in 1, 2) {
        Invoke-Install $Old @{ Uninstall = $true }
        Assert-Equal (Get-State) $before
    }
    Assert-Contains "$($Vm.Calls)" 'pnputil /scan-devices'
}

Test-Case 'removal also works where an HCA takes its children along' {
    New-Machine
    $before = Get-State
    Invoke-Install $New
    $Vm.RemovesChildren = $true
    Invoke-Install $New @{ Uninstall = $true }
    Assert-Equal (Get-State) $before
}

Test-Case "removal leaves a card that has another maker's driver" {
    New-Machine
    Invoke-Install $New
    (Add-Card).Inf = 'oem0.inf'
    Invoke-Install $New @{ Uninstall = $true }
    Assert-Equal (Get-Hca | ForEach-Object { $_.Instance }) $Card
}
