# What a run leaves: JUnit XML, and the bundle.

# Each case has Group, Name, Seconds, Output, and a Verdict of passed, failure or skipped with its Reason.
function Export-JUnit([object[]]$Cases, [string]$Path) {
    $xml = [Xml.XmlWriter]::Create($Path, [Xml.XmlWriterSettings]@{ Indent = $true; Encoding = [Text.UTF8Encoding]::new($false) })
    $open = {
        param($Element, $Attributes)
        $xml.WriteStartElement($Element)
        foreach ($name in $Attributes.Keys) { $xml.WriteAttributeString($name, (ConvertTo-PlainText $Attributes[$name])) }
    }
    try {
        $failures, $skipped = foreach ($verdict in 'failure', 'skipped') { @($Cases | Where-Object { $_.Verdict -eq $verdict }).Count }
        $xml.WriteStartElement('testsuites')
        & $open 'testsuite' ([ordered]@{ name = 'ribs under Driver Verifier'; tests = $Cases.Count; failures = $failures; errors = 0; skipped = $skipped })
        foreach ($case in $Cases) {
            $time = $case.Seconds.ToString('0.000', [cultureinfo]::InvariantCulture)
            & $open 'testcase' ([ordered]@{ classname = $case.Group; name = $case.Name; time = $time })
            if ($case.Verdict -ne 'passed') {
                & $open $case.Verdict @{ message = $case.Reason }
                $xml.WriteEndElement()
            }
            $xml.WriteElementString('system-out', (ConvertTo-PlainText $case.Output))
            $xml.WriteEndElement()
        }
        $xml.WriteEndDocument()
    } finally { $xml.Dispose() }
}

# The cases of `ribs selftest`. The text is the machine's, so it may name no DTD, and a name has one line.
function Import-JUnit([string]$Text) {
    $xml = [Xml.XmlDocument]::new()
    $xml.Load([Xml.XmlReader]::Create([IO.StringReader]::new($Text), [Xml.XmlReaderSettings]@{ DtdProcessing = 'Prohibit' }))
    foreach ($case in $xml.SelectNodes('//testcase')) {
        $group, $name = 'classname', 'name' | ForEach-Object { $case.GetAttribute($_) -replace '[^\w ]', '?' }
        $verdict, $reason = 'passed', ''
        foreach ($node in $case.SelectNodes('failure | skipped')) { $verdict, $reason = $node.LocalName, $node.GetAttribute('message') }
        @{ Group = $group; Name = $name; Verdict = $verdict; Reason = $reason; Seconds = [double]$case.GetAttribute('time') }
    }
}

# Compress-Archive takes no file above 2 GB, which a dump can be.
function Export-Bundle([string]$Folder, [string]$Path) {
    Add-Type -AssemblyName System.IO.Compression, System.IO.Compression.FileSystem
    $zip = [IO.Compression.ZipFile]::Open($Path, 'Create')
    try {
        foreach ($file in [IO.Directory]::GetFiles($Folder, '*', 'AllDirectories')) {
            $name = $file.Substring($Folder.Length + 1).Replace('\', '/')
            $null = [IO.Compression.ZipFileExtensions]::CreateEntryFromFile($zip, $file, $name, 'Fastest')
        }
    } finally { $zip.Dispose() }
}
