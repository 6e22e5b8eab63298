# This formula is named omlx-engine because the oMLX app's formula is named omlx.
class OmlxEngine < Formula
  desc "Local language models on MLX, with a prompt cache that survives restarts"

  # A tap is a clone of the repository, so the source is whatever that clone has checked out.
  root = Pathname(__FILE__).realpath.parent.parent
  if (root/".git/HEAD").file?
    checkout = (root/".git/HEAD").read.strip
    branch = checkout[%r{\Aref: refs/heads/(.+)}, 1]
    url "file://#{root}", using: :git, **(branch ? { branch: } : { revision: checkout })
    version (root/"core/__init__.py").read[/^VERSION = "(.+)"$/, 1]
  else
    # Homebrew also loads a copy of this file from the installed keg, whose folder is named for the version.
    url "file://#{root}", using: :git
    version root.basename.to_s
  end
  license "Apache-2.0"

  depends_on arch: :arm64
  depends_on macos: :sonoma
  depends_on "python@3.13"

  # After `install`, Homebrew rewrites the id of every dylib in the keg, and wheels built with Rust often have no room
  # for a longer one. So the dependencies stay zipped until that is over. omlx itself is plain Python on a Mac, and
  # goes in now because its command must exist when the keg is linked.
  def install
    system "python3.13", "-m", "venv", libexec
    pip = libexec/"bin/pip"
    wheels = libexec/"wheels"
    system pip, "wheel", "--only-binary=:all:", "--wheel-dir=#{wheels}", buildpath
    system pip, "install", "--no-deps", "--no-index", "--find-links=#{wheels}", "omlx==#{version}"
    bin.install_symlink libexec/"bin/omlx"

    bash_completion.install "completions/omlx.bash" => "omlx"
    zsh_completion.install "completions/_omlx"
    fish_completion.install "completions/omlx.fish"
  end

  post_install_steps do
    run "bin/pip", base: :libexec,
                   args: ["install", "--no-cache-dir", "--no-index", "--find-links={{libexec}}/wheels", "omlx"]
    remove "wheels", base: :libexec, recursive: true
  end

  def caveats
    <<~EOS
      The command is `omlx`. Check the set-up with:
        omlx doctor
      The oMLX app's formula installs that command too. To use this one instead:
        brew unlink omlx && brew link omlx-engine
      The service reads its settings from config.toml, which `omlx config` edits.
      Use either `brew services` or `omlx service install`, and not both.
    EOS
  end

  service do
    run [opt_bin/"omlx", "serve", "--as-service"]
    keep_alive successful_exit: false
    # Running requests get 30 seconds, and then the cache is saved.
    stop_timeout 60
    # Any other kind of job has its processor time and its disk throttled.
    process_type :interactive
    environment_variables PATH: std_service_path_env
    log_path var/"log/omlx-engine.log"
    error_log_path var/"log/omlx-engine.log"
  end

  test do
    assert_match version.to_s, shell_output("#{bin}/omlx --version")
    assert_equal (zsh_completion/"_omlx").read, shell_output("#{bin}/omlx completion zsh")
    system libexec/"bin/pip", "check"
    system bin/"omlx", "doctor", "--self-test"
  end
end
