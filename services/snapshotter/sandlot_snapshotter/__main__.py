from sandlot_snapshotter.main import main

main()
