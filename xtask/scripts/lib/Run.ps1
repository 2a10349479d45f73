# What Invoke-RibsVerifier.ps1 does, and in which order. $Run holds the run's settings and state.

$GuestName = 'ribs-verifier'
$GuestFolder = "C:\$GuestName"
$ProbeSeconds = 120

# The bar keeps what the machine said from passing for a command to the CI system.
function Write-Detail([string]$Text) {
    foreach ($line in (ConvertTo-PlainText $Text).Split("`n") | Where-Object { $_.Trim() }) { Write-Line "    | $($line.Replace('##[', '## ['))" }
}

function Add-Case([hashtable]$Run, [string]$Group, [string]$Name, [string]$Verdict, [string]$Reason, [string]$Output = '', [double]$Seconds = 0) {
    $Run.Cases.Add(@{ Group = $Group; Name = $Name; Verdict = $Verdict; Reason = $Reason.Trim(); Output = $Output; Seconds = $Seconds })
    Write-Line ('{0,-8} {1}: {2}' -f $Verdict, $Group, $Name)
    if ($Verdict -eq 'failure') {
        $Run.Failed = $true
        Write-Detail $Reason
    }
}

# Runs the block as a test case, unless an earlier one has failed.
function Invoke-Case([hashtable]$Run, [string]$Group, [string]$Name, [scriptblock]$Body, [switch]$Always) {
    if ($Run.Failed -and -not $Always) { return Add-Case $Run $Group $Name 'skipped' 'An earlier step failed.' }
    $began, $verdict, $reason = (Get-Clock), 'passed', ''
    $said = [Collections.Generic.List[string]]::new()
    try { & $Body | ForEach-Object { $said.Add("$_") } } catch { $verdict, $reason = 'failure', $_.Exception.Message }
    Add-Case $Run $Group $Name $verdict $reason ($said -join "`n") ((Get-Clock) - $began)
}

# Returns Guest.ps1's answer.
function Invoke-Guest([hashtable]$Run, [string]$Step, [int]$Seconds) {
    # Forward slashes mean the same to whichever shell the SSH server uses.
    $script = "$GuestFolder\scripts\lib\Guest.ps1".Replace('\', '/')
    $command = "powershell.exe -NoProfile -NonInteractive -ExecutionPolicy Bypass -File $script -Step $Step$($Run.GuestOptions)"
    $output = Invoke-Machine $Run.Machine $command $Seconds
    if ($output -notmatch '(?m)^ribs-answer ([\w+/=]+)\s*$') { throw "The machine gave no answer. $output" }
    ConvertFrom-Json ([Text.Encoding]::UTF8.GetString([Convert]::FromBase64String($Matches[1])))
}

# Runs a step, and throws if it fails or hangs, or if Windows has gone down since the last one.
function Invoke-Step([hashtable]$Run, [string]$Step) {
    try {
        $answer = Invoke-Guest $Run $Step $Run.Seconds
    } catch {
        $Run.Silent = $true
        throw
    }
    $answer.Output
    $Run.JUnit = $answer.JUnit
    if ($answer.HasDump -or ($Run.Boot -and $answer.Boot -ne $Run.Boot)) { throw 'Windows crashed or restarted.' }
    $Run.Boot = $answer.Boot
    if ($answer.Failure) { throw $answer.Failure }
}

function Wait-NewBoot([hashtable]$Run) {
    Wait-Until $Run.Seconds "Windows did not come back within $($Run.Seconds) s." {
        $probed = Invoke-Guest $Run 'probe' $ProbeSeconds
        if ($probed.Boot -ne $Run.Boot) { $probed }
    }
}

function Restart-Guest([hashtable]$Run) {
    Invoke-Step $Run 'restart'
    $Run.Silent = $true
    $answer = Wait-NewBoot $Run
    $Run.Silent = $false
    $Run.Boot = $answer.Boot
    if ($answer.HasDump) { throw 'Windows crashed while it restarted.' }
}

# Puts the packages and scripts in the bundle's folder, and from there on the machine.
function Send-Package([hashtable]$Run) {
    $staged = [IO.Directory]::CreateDirectory((Join-Path $Run.Bundle $GuestName)).FullName
    $parts = @(Get-RibsPackage $Run.Folder | ForEach-Object { Split-Path $_.Path }) + ('scripts', 'ribs.exe', 'ribs.pdb', $CertificateFile | ForEach-Object { Join-Path $Run.Folder $_ })
    foreach ($part in $parts | Where-Object { Test-Path -LiteralPath $_ }) { Copy-Item -LiteralPath $part -Destination $staged -Recurse }
    $told = [Collections.Generic.HashSet[string]]::new()
    Wait-Until $Run.Seconds "The machine did not answer within $($Run.Seconds) s." {
        try { Invoke-Machine $Run.Machine 'hostname.exe' $ProbeSeconds } catch {
            # A wrong password or key looks like a machine that is still starting.
            if ($told.Add($_.Exception.Message)) { Write-Line 'Waiting for the machine:'; Write-Detail $_.Exception.Message }
            throw
        }
    }
    Copy-MachineFolder $Run.Machine $staged 'C:\' $true $Run.Seconds
    $Run.Reached = $true
}

# Its cases become the run's own.
function Invoke-SelfTestCase([hashtable]$Run) {
    $Run.JUnit = ''
    $cases = [Collections.Generic.List[object]]::new()
    Invoke-Case $Run 'standard' 'ribs selftest' {
        try { Invoke-Step $Run 'selftest' } finally { if ($Run.JUnit) { $cases.AddRange(@(Import-JUnit $Run.JUnit)) } }
    }
    foreach ($case in $cases) { Add-Case $Run "selftest, $($case.Group)" $case.Name $case.Verdict $case.Reason '' $case.Seconds }
}

function Invoke-Pass([hashtable]$Run) {
    if ($Run.Machine.Snapshot) {
        Invoke-Case $Run 'set-up' 'snapshot restored' { Restore-Machine $Run.Machine $Run.Seconds }
    } else {
        Add-Case $Run 'set-up' 'snapshot restored' 'skipped' '-NoRestore was given.'
    }
    Invoke-Case $Run 'set-up' 'machine prepared' { Send-Package $Run; Invoke-Step $Run 'prepare'; Restart-Guest $Run }
    Invoke-Case $Run 'set-up' 'drivers installed' { Invoke-Step $Run "install -Now $([datetimeoffset]::UtcNow.ToUnixTimeSeconds())" }

    Invoke-Case $Run 'standard' 'Verifier on' { Invoke-Step $Run 'enable'; Restart-Guest $Run }
    Invoke-Case $Run 'standard' 'links up' { Invoke-Step $Run 'links' }
    Invoke-Case $Run 'standard' 'drivers verified' { Invoke-Step $Run 'verified' }
    Invoke-Case $Run 'standard' 'traffic' { Invoke-Step $Run 'traffic' }
    Invoke-SelfTestCase $Run
    Invoke-Case $Run 'standard' 'disable and enable' { foreach ($cycle in 1..$Run.Cycles) { Invoke-Step $Run 'cycle' } }
    Invoke-Case $Run 'standard' 'drivers unloaded' { Invoke-Step $Run 'unloaded' }

    if ($Run.SkipLowResources) { return Add-Case $Run 'low resources' 'disable and enable' 'skipped' '-SkipLowResources was given.' }
    Invoke-Case $Run 'low resources' 'Verifier on' { Invoke-Step $Run 'enable -LowResources'; Restart-Guest $Run }
    Invoke-Case $Run 'low resources' 'disable and enable' { foreach ($cycle in 1..$Run.Cycles) { Invoke-Step $Run 'cycle -LowResources' } }
    Invoke-Case $Run 'low resources' 'drivers verified' { Invoke-Step $Run 'verified -LowResources' }
}

# Gets the machine to answer again, with the dump of whatever stopped it.
function Resume-Guest([hashtable]$Run) {
    $answer = $null
    try {
        # A machine that has crashed needs time to write its dump and start.
        $answer = Wait-Until $Run.Seconds 'The machine does not answer.' { Invoke-Guest $Run 'probe' $ProbeSeconds }
    } catch { $_.Exception.Message }
    if (-not $answer -or ($Run.Silent -and $answer.Boot -eq $Run.Boot)) {
        try {
            Send-MachineNmi $Run.Machine $ProbeSeconds
            $Run.Forced = $true
        } catch { "The hang leaves no dump: $($_.Exception.Message)" }
        if ($Run.Forced) { $answer = Wait-NewBoot $Run }
    }
    if (-not $answer) { throw 'The machine does not answer, so its logs and any dump are still on its disk.' }
    $Run.Restarted = $Run.Boot -and $answer.Boot -ne $Run.Boot
    if ($Run.Restarted) {
        # Windows takes the dump out of the page file some time after it starts.
        try { $null = Wait-Until 300 'Windows wrote no dump.' { (Invoke-Guest $Run 'probe' $ProbeSeconds).HasDump } } catch { $_.Exception.Message }
    }
}

function Assert-NoCrash([hashtable]$Run) {
    $dump = Join-Path $Run.Bundle 'report/MEMORY.DMP'
    if (-not [IO.File]::Exists($dump)) {
        if ($Run.Restarted) { throw 'Windows restarted and left no dump. Give it a page file on its system disk.' }
        return
    }
    try {
        if ($Run.Debugger) {
            $analysis = Get-DumpAnalysis $Run.Debugger $dump $Run.Folder $Run.Seconds
        } else {
            $answer = Invoke-Guest $Run 'analyze' $Run.Seconds
            $analysis = $answer.Output + $answer.Failure
        }
    } catch { $analysis = "The dump could not be analysed: $($_.Exception.Message)" }
    [IO.File]::WriteAllText((Join-Path $Run.Bundle 'analysis.txt'), (ConvertTo-PlainText $analysis))
    $analysis
    $cause = if ($Run.Forced) { 'hung, and was stopped with' } else { 'crashed with' }
    throw "Windows $cause $(Get-BugCheck $dump). See analysis.txt and report/MEMORY.DMP in the bundle."
}

function Receive-Report([hashtable]$Run) {
    if (-not $Run.Reached) { return }
    Invoke-Case $Run 'report' 'logs fetched' -Always {
        Resume-Guest $Run
        (Invoke-Guest $Run 'report' $Run.Seconds).Output
        Copy-MachineFolder $Run.Machine "$GuestFolder\report" $Run.Bundle $false (4 * $Run.Seconds)
    }
    if ($Run.Cases[-1].Verdict -ne 'passed') { return Add-Case $Run 'report' 'no crash' 'skipped' 'The logs were not fetched.' }
    Invoke-Case $Run 'report' 'no crash' -Always { Assert-NoCrash $Run }
}
