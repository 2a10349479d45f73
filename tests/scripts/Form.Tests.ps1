# What needs no stand-in: the scripts' form, the C#, and running real programs.

using namespace System.Management.Automation.Language

$Scripts = Join-Path $Zip 'scripts'
$Shell = (Get-Process -Id $PID).Path
. (Join-Path $Scripts 'lib/System.ps1')

function Read-Script([string]$Path) {
    $tokens = $errors = $null
    $tree = [Parser]::ParseFile($Path, [ref]$tokens, [ref]$errors)
    Assert-Equal $errors @()
    @{ Tree = $tree; Tokens = $tokens }
}

function Find-Node($Script, [type]$Kind) { $Script.Tree.FindAll({ $args[0] -is $Kind }, $true) }

function Get-Signature([string]$Path) {
    foreach ($function in Find-Node (Read-Script $Path) ([FunctionDefinitionAst])) { "$($function.Name)($($function.Parameters | ForEach-Object { if ($_) { $_.Name } }))" }
}

function Get-Refusal([scriptblock]$Block) { try { $null = & $Block; 'none' } catch { "$($_.Exception.GetType().Name): $($_.Exception.Message)" } }

Test-Case 'every script parses, and keeps to what Windows PowerShell 5.1 has' {
    $verbs = (Get-Verb).Verb
    $aliases = (Get-Alias).Name
    $since7 = 'AndAnd', 'OrOr', 'QuestionMark', 'QuestionQuestion', 'QuestionQuestionEquals', 'QuestionDot', 'QuestionLBracket', 'Clean'
    foreach ($path in [IO.Directory]::GetFiles($Scripts, '*.ps1', 'AllDirectories')) {
        $script = Read-Script $path
        $faults = @(
            # Without a byte-order mark, 5.1 reads a script as ANSI.
            [regex]::Matches([IO.File]::ReadAllText($path), '[^\n -~]|\$Is(Windows|Linux)|`[eu]')
            $script.Tokens.Where({ "$($_.Kind)" -in $since7 })
            @(Find-Node $script ([FunctionDefinitionAst])).Where({ $_.Name.Split('-')[0] -notin $verbs })
            @(Find-Node $script ([CommandAst])).Where({ $_.GetCommandName() -in $aliases -or ($_.GetCommandName() -eq 'Join-Path' -and $_.CommandElements.Count -gt 3) })
        )
        if ($faults) { throw "${path}: $faults" }
    }
}

Test-Case 'the help covers every parameter' {
    foreach ($path in [IO.Directory]::GetFiles($Scripts, '*.ps1')) {
        $tree = (Read-Script $path).Tree
        $names = $tree.ParamBlock.Parameters | ForEach-Object { $_.Name.VariablePath.UserPath.ToUpperInvariant() }
        Assert-Equal ($tree.GetHelpContent().Parameters.Keys | Sort-Object) ($names | Sort-Object)
    }
}

Test-Case 'the stand-in has the functions that it stands in for' {
    $standIn = Get-Signature (Join-Path $Tests 'StandIn.ps1')
    Assert-Equal (Get-Signature (Join-Path $Scripts 'lib/System.ps1') | Where-Object { $_ -notin $standIn }) 'Import-Native()'
}

Test-Case "the C# compiles as C# 5, with the sizes of Windows' structures" {
    $options = if ($PSVersionTable.PSEdition -eq 'Core') { @{ CompilerOptions = '-langversion:5' } } else { @{} }
    Add-Type -TypeDefinition ([IO.File]::ReadAllText((Join-Path $Scripts 'lib/Native.cs'))) @options
    $structures = [Ribs.Native+SP_DEVINFO_DATA]::new(), [Ribs.Native+SYSTEM_CODEINTEGRITY_INFORMATION]::new(),
        [Ribs.Native+SP_DEVINSTALL_PARAMS_W]::new()
    Assert-Equal ($structures | ForEach-Object { [Runtime.InteropServices.Marshal]::SizeOf($_) }) 32, 8, 584
}

Test-Case 'a program gets its arguments as they are, and gives its output and exit code' {
    $echo = Join-Path (New-Folder) 'echo.ps1'
    [IO.File]::WriteAllText($echo, '[Console]::Write($args -join "|"); [Console]::Error.Write("!"); exit 7')
    $words = 'a b', '', 'C:\a b\', 'say "x"', '\"', 'a&b;$c'
    $ran = Invoke-Program $Shell (('-NoProfile', '-File', $echo) + $words) 600
    Assert-Equal $ran.ExitCode, $ran.Output 7, "$($words -join '|')!"
    Assert-Contains (Get-Refusal { Invoke-Program 'ribs-absent' @() 600 }) 'Cannot start ribs-absent'
}

Test-Case 'a job gets its arguments, and passes its error on' {
    $machine = @{ Credential = [pscredential]::new('admin', (ConvertTo-SecureString 'word' -AsPlainText -Force)) }
    $job = { param($Machine, $More) throw "$($Machine.Credential.GetNetworkCredential().Password) $More" }
    Assert-Contains (Get-Refusal { Invoke-Limited $job ($machine, 'more') 600 }) 'word more'
}

Test-Case 'a program or a job that never ends is given up on' {
    Assert-Contains (Get-Refusal { Invoke-Program $Shell ('-NoProfile', '-Command', 'Start-Sleep 600') 0 }) 'TimeoutException'
    Assert-Contains (Get-Refusal { Invoke-Limited { Start-Sleep 600 } @(1) 1 }) 'TimeoutException'
}
