from holon_gateways.cli.main import main

main()
